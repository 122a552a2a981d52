# accelerate launch recipes/depth_estimation.py --config smoke_sdfa_net
# The same for SDFA-Net: three steps of each stage.
extends: smoke
method: sdfa_net
demo_frames: 1
height: 24
width: 40
crop_height: 24
crop_width: 24
min_zoom: 1
levels: 4
min_disparity: 0.5
max_disparity: 4
drop_path: 0
loss_weights: [perceptual=0]
mirror: swap
colour: gamma
distill_epoch: 2
