# accelerate launch recipes/depth_estimation.py --config fsre_depth --data KITTI/ --train_list train_zhou_list.txt
# FSRE-Depth from video and the labels in KITTI/segmentation/. The toolbox reports abs_rel 0.107 with median scaling.
extends: toolbox_mono
method: fsre_depth
colour: jitter
lr: 1.5e-4
lr_drops: [10, 15]
