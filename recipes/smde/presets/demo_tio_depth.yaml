# accelerate launch recipes/depth_estimation.py --config demo_tio_depth
# A small TiO-Depth goes through all three stages on the demo's scenes.
extends: demo_sdfa_net
method: tio_depth
stereo_epoch: 3
