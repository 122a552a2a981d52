# accelerate launch recipes/depth_estimation.py --config demo_fal_net
# A small FAL-Net learns the demo's scenes.
extends: demo_sdfa_net
method: fal_net
demo_train: 240
epochs: 7
lr_drops: [5, 6]
