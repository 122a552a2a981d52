# accelerate launch recipes/depth_estimation.py
# A small Monodepth2 learns depth in metres from generated stereo pairs, and is scored on scenes it has not seen.
data: demo
backbone: tiny
supervision: stereo
height: 48
width: 128
min_depth: 0.5
max_depth: 10
batch_size: 8
epochs: 6
lr: 1e-3
lr_drops: [5]
colour: none
log_every: 45
picture_every: 180
