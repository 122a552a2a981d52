# A small model for any modalities. As flags, the sizes of absent ones would be refused.
size: micro
image_size: 16
num_frames: 3
width: 16
heads: 2
layers: 1
skeleton_layers: 1
batch_size: 2
log_with: none
eval_every: 0
