# accelerate launch recipes/depth_estimation.py --config smoke
# Six steps of mono+stereo Monodepth2 in seconds, with augmentation and no noise, to compare runs number for number.
data: demo
demo_train: 24
demo_held_out: 11
backbone: tiny
supervision: mono+stereo
height: 34
width: 40
min_depth: 0.5
max_depth: 10
freeze_norm: true
tie_noise: 0
batch_size: 8
epochs: 2
lr_drops: [1]
lr_drop_factor: 0.8
log_every: 1
