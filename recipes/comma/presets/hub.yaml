# accelerate launch recipes/narration_grounding.py --config hub --data YOUR_VIDEOS
# CoMMA's head on frozen encoders from the Hub: a first run on your own videos, sized for a CPU.
video_encoder: timm/resnet18.a1_in1k
text_encoder: google/bert_uncased_L-2_H-128_A-2
width: 128
num_frames: 4
fps: 2
frames_per_cell: 2
max_words: 32
zero_init_attention: true
min_time: 2
crop: squash
flip: false
batch_size: 32
max_steps: 300
lr: 1e-3
attention_lr: 5e-5
warmup_steps: 20
eval_windows: 2
eval_clips: 1000
eval_every: 100
save_every: 100
