# accelerate launch recipes/depth_estimation.py --config depth_hints_large --data KITTI/
# The same at 320x1024, also from ImageNet. The toolbox reports abs_rel 0.094.
extends: depth_hints
height: 320
width: 1024
