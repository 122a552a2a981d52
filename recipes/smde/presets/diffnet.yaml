# accelerate launch recipes/depth_estimation.py --config diffnet --data KITTI/ --train_list train_zhou_list.txt
# DIFFNet from video. The toolbox reports abs_rel 0.105 with median scaling.
extends: toolbox_mono
method: diffnet
batch_size: 16
