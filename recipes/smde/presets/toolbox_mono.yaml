# accelerate launch recipes/depth_estimation.py --config toolbox_mono --data KITTI/ --train_list train_zhou_list.txt
# Monodepth2 from video as SMDE-Pytorch trains it. The toolbox reports abs_rel 0.113 with median scaling.
extends: monodepth2_mono
variant: toolbox
kitti_camera: fixed
colour: gamma
protocol: kitti
