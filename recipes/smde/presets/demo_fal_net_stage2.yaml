# accelerate launch recipes/depth_estimation.py --config demo_fal_net_stage2 --weights RUN/final
# A small FAL-Net, in stage 2, learns the demo's scenes.
extends: demo_fal_net
stage: 2
epochs: 1
lr: 1e-4
eval_first: true
