# accelerate launch recipes/depth_estimation.py --config ocfd_net --data KITTI/
# OCFD-Net from stereo pairs. The toolbox reports abs_rel 0.091.
extends: sdfa_net
method: ocfd_net
mirror: flip
batch_size: 8
