# accelerate launch recipes/depth_estimation.py --config tio_depth --data KITTI/
# All three stages in one run. The toolbox reports abs_rel 0.085 from one image, and 0.063 from a pair.
extends: sdfa_net
method: tio_depth
crop_height: 256
crop_width: 832
kitti_camera: fixed
batch_size: 8
stereo_epoch: 21
distill_epoch: 31
lr_drops: [20, 30, 40, 45]
