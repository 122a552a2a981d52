# accelerate launch recipes/depth_estimation.py --config depth_hints --data KITTI/
# DepthHints from stereo pairs. The first epoch makes the hints, 15 GB of them, with OpenCV.
# The toolbox reports abs_rel 0.100 with --post_processing edge.
extends: toolbox_stereo
method: depth_hints
batch_size: 6
lr_drops: [5, 10, 15]
