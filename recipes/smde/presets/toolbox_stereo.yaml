# accelerate launch recipes/depth_estimation.py --config toolbox_stereo --data KITTI/
# Monodepth2 from 22,600 stereo pairs as SMDE-Pytorch trains it. The toolbox reports abs_rel 0.108.
extends: toolbox_mono
supervision: stereo
