# accelerate launch recipes/object_counting.py
# A small LOCA learns from scratch to count the shapes that match its exemplars, among others that do not.
data: demo
backbone: tiny
image_size: 80
width: 64
heads: 4
encoder_layers: 1
adaptation_steps: 2
dropout: 0
batch_size: 8
epochs: 5
lr: 1e-3
backbone_lr: 1e-3
warmup_steps: 50
lr_drop: 4
lr_drop_factor: 0.1
max_grad_norm: 1
tiling: 0
jitter: 0
log_every: 50
