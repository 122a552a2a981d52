# accelerate launch recipes/depth_estimation.py --config demo_fal_net_stage2 --weights RUN/final
# A small FAL-Net, in stage 2, learns the demo's scenes.
extends: demo_fal_net
stage: 2
epochs: 2
lr: 2.5e-4
lr_drops: [1]
eval_first: true
