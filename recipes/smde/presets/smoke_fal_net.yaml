# accelerate launch recipes/depth_estimation.py --config smoke_fal_net
# Six steps of a tiny FAL-Net, to compare runs number for number.
extends: smoke_sdfa_net
method: fal_net
height: 36
width: 48
crop_height: 36
crop_width: 40
