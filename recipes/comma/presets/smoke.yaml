# accelerate launch recipes/narration_grounding.py --config smoke
# Six steps in seconds, with augmentation and fixed norm statistics, for comparing two runs number for number.
data: demo
demo_train: 13
demo_held_out: 11
video_encoder: tiny
text_encoder: tiny
freeze_video: false
freeze_text: false
freeze_norm: true
kaiming_init: true
width: 16
num_frames: 2
fps: 1
image_size: 48
max_words: 14
batch_size: 8
epochs: 2
lr: 1e-3
attention_lr: null  # the same as lr
zero_init_attention: false
warmup_steps: 2
decay_steps: 16
log_every: 1
