# accelerate launch recipes/depth_estimation.py --config finetune --data recordings/
# The pretrained model, fitted as in `quick` and then trained whole on stereo pairs. It needs a GPU.
# For video or measured depth, add --supervision.
method: pretrained
supervision: stereo
kitti_camera: calibrated
batch_size: 8
epochs: 5
lr: 1e-5
lr_drops: [4]
eval_first: true
