# accelerate launch recipes/depth_estimation.py --config monodepth2_stereo --data KITTI/
# From stereo pairs, in metres. The paper lists both sides of each pair (45,200 lines) and reports abs_rel 0.109.
extends: monodepth2_mono
supervision: stereo
