# accelerate launch recipes/depth_estimation.py --config epc_depth --data KITTI/
# EPCDepth from stereo pairs and DepthHints' hints. The toolbox reports abs_rel 0.090, which it
# trained with --method_settings corner_aligned=false.
extends: depth_hints_large
method: epc_depth
lr_drops: [15]
