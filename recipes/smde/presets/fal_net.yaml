# accelerate launch recipes/depth_estimation.py --config fal_net --data KITTI/
# FAL-Net's stage 1, from stereo pairs and with no pretraining. The toolbox reports abs_rel 0.103.
extends: sdfa_net
method: fal_net
height: 375
width: 1242
batch_size: 8
