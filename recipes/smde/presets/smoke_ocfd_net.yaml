# accelerate launch recipes/depth_estimation.py --config smoke_ocfd_net
# Six steps of a tiny OCFD-Net, to compare runs number for number.
extends: smoke_fal_net
method: ocfd_net
mirror: flip
