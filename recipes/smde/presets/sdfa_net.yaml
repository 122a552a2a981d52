# accelerate launch recipes/depth_estimation.py --config sdfa_net --data KITTI/
# Both stages in one run. The toolbox reports abs_rel 0.089, and 0.084 with --extra_data Cityscapes/.
method: sdfa_net
height: 384
width: 1280
crop_height: 192
crop_width: 640
mirror: swap
colour: gamma
kitti_camera: corrected
batch_size: 12
epochs: 50
distill_epoch: 26
beta1: 0.5
lr_drops: [30, 40]
lr_drop_factor: 0.5
sync_batchnorm: true
eval_first: true
log_every: 100
