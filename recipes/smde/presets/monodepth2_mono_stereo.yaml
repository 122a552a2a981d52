# accelerate launch recipes/depth_estimation.py --config monodepth2_mono_stereo --data KITTI/ --train_list train_zhou_list.txt
# From video and stereo pairs together, in metres. The paper reports abs_rel 0.106.
extends: monodepth2_mono
supervision: mono+stereo
