# accelerate launch recipes/depth_estimation.py --config quick --data recordings/
# Metres from a few frames: a pretrained model's scale and shift, from measured depth or stereo pairs.
# A search fits both before the loop, which then only has to score and export them.
method: pretrained
supervision: auto
kitti_camera: calibrated
freeze_network: true
mirror: none
colour: none
batch_size: 2
max_steps: 1
picture_every: 0
