# accelerate launch recipes/action_recognition.py
# A small ActionMAE learns three motions and their reverses from four sensors. Top-1 is 1.00, also from each alone.
data: demo
cache_frames: true
size: micro
image_size: 32
num_frames: 6
width: 64
heads: 4
layers: 1
skeleton_layers: 3
memory_tokens: 1
centre_skeleton: true
dropout: 0
drop_path: 0
augment_per: clip
jitter: 0.5
batch_size: 16
epochs: 30
lr: 2e-3
lr_batch_size: 16
warmup_epochs: 2
lr_drop: 24
max_grad_norm: 1
eval_every: 75
save_every: 75
log_every: 25
