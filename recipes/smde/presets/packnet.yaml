# accelerate launch recipes/depth_estimation.py --config packnet --data KITTI/ --train_list train_zhou_list.txt
# PackNet from video, with no pretraining. The paper reports abs_rel 0.111 with median scaling.
extends: toolbox_mono
method: packnet
batch_size: 4
epochs: 100
lr: 2e-4
lr_drops: [60]
lr_drop_factor: 0.5
