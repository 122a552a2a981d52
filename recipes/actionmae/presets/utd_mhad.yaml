# accelerate launch recipes/action_recognition.py --config utd_mhad --data UTD-MHAD/
# A small ActionMAE from scratch, on a CPU. On a part with 6 actions and 96 clips, top-1 for the even subjects is 0.98
# with both modalities, 1.00 from depth and 0.96 from skeletons. All 27 actions have not been tried.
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
