# accelerate launch recipes/depth_estimation.py --config r_msfm6 --data KITTI/ --train_list train_zhou_list.txt
# R-MSFM with six steps, from video. The toolbox reports abs_rel 0.110 with median scaling.
extends: toolbox_mono
method: r_msfm
recurrent_steps: 6
epochs: 40
lr: 2e-4
lr_drops: []
weight_decay: 5e-5
max_grad_norm: 1
