# accelerate launch recipes/depth_estimation.py --config diffnet_large --data KITTI/ --train_list train_zhou_list.txt
# The same at 320x1024, also from ImageNet. The toolbox reports abs_rel 0.099 with median scaling.
extends: diffnet
height: 320
width: 1024
batch_size: 12
