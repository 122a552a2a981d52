# accelerate launch recipes/action_recognition.py --config utd_mhad --data UTD-MHAD/
# A small ActionMAE from scratch, on a CPU. docs/action_recognition.md has its scores, on 6 of the 27 actions.
modalities: [depth, skeleton]
val_size: 0
cache_frames: true
size: micro
image_size: 56
num_frames: 10
width: 64
heads: 4
layers: 1
skeleton_layers: 4
memory_tokens: 1
centre_skeleton: true
augment_per: clip
flip: 0  # a mirrored swipe to the left is a swipe to the right
batch_size: 16
epochs: 250
lr: 2e-3
lr_batch_size: 16
weight_decay: 0.05
warmup_epochs: 10
lr_drop: 190
extra_lr_drop: 0
max_grad_norm: 1
log_every: 50
save_every: 150
