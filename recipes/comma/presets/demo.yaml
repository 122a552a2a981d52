# accelerate launch recipes/narration_grounding.py
# CoMMA's head on tiny encoders learns, from sentences alone, to point at the shape that one names.
data: demo
video_encoder: tiny
text_encoder: tiny
freeze_video: false
freeze_text: false
width: 64
num_frames: 2
fps: 1
image_size: 64
max_words: 14
zero_init_attention: true
min_time: 0
batch_size: 16
epochs: 2
lr: 2e-3
attention_lr: 5e-5  # any faster, and the rollout learns to pass through `the`, which looks at the background
warmup_steps: 30
scores: pointing
eval_batch_size: 64
log_every: 50
