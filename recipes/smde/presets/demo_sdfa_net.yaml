# accelerate launch recipes/depth_estimation.py --config demo_sdfa_net
# A small SDFA-Net goes through both stages on the demo's scenes. It leaves out the terms that need VGG-19.
data: demo
demo_train: 120
demo_frames: 1
method: sdfa_net
backbone: tiny
height: 48
width: 128
levels: 12
min_disparity: 1.5
max_disparity: 14
drop_path: 0
loss_weights: [perceptual=0]
mirror: swap
colour: none
batch_size: 4
epochs: 5
distill_epoch: 4
lr: 1e-3
lr_drops: [4]
lr_drop_factor: 0.5
log_every: 30
picture_every: 75
