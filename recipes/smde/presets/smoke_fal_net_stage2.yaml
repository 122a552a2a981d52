# accelerate launch recipes/depth_estimation.py --config smoke_fal_net_stage2 --weights RUN/final
# Six steps of a tiny FAL-Net in stage 2, to compare runs number for number.
extends: smoke_fal_net
stage: 2
