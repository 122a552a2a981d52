# accelerate launch recipes/depth_estimation.py --config toolbox_large --data KITTI/ --weights RUN/final
# Epochs 11 to 20 at 320x1024, on a toolbox_mono or toolbox_stereo run that was stopped with --epochs 10.
# The toolbox reports abs_rel 0.109 from video and 0.104 from stereo pairs.
extends: monodepth2_large
kitti_camera: fixed
colour: gamma
protocol: kitti
batch_size: 4
first_epoch: 11
epochs: 10
lr: 1e-4
