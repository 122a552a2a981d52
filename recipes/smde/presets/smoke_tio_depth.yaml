# accelerate launch recipes/depth_estimation.py --config smoke_tio_depth
# The same for TiO-Depth: three steps with one update, then three with all three.
extends: smoke_sdfa_net
method: tio_depth
stereo_epoch: 2
