# accelerate launch recipes/depth_estimation.py --config fal_net_stage2 --data KITTI/ --weights RUN/final
# Stage 2, on a fal_net run. The toolbox reports abs_rel 0.099, and 0.096 with --post_processing multiscale.
extends: fal_net
stage: 2
batch_size: 4
epochs: 20
lr: 5e-5
lr_drops: [10]
