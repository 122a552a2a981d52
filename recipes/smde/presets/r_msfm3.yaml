# accelerate launch recipes/depth_estimation.py --config r_msfm3 --data KITTI/ --train_list train_zhou_list.txt
# The same with three steps. The toolbox reports abs_rel 0.112 with median scaling.
extends: r_msfm6
recurrent_steps: 3
