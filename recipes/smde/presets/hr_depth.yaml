# accelerate launch recipes/depth_estimation.py --config hr_depth --data KITTI/ --train_list train_zhou_list.txt
# HR-Depth from video. The toolbox reports abs_rel 0.102 with median scaling.
extends: toolbox_mono
method: hr_depth
height: 384
width: 1280
