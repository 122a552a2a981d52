# accelerate launch recipes/depth_estimation.py --config demo_ocfd_net
# A small OCFD-Net learns the demo's scenes.
extends: demo_sdfa_net
method: ocfd_net
mirror: flip
