# accelerate launch recipes/depth_estimation.py --config demo_fsre_depth
# A small FSRE-Depth learns the demo's scenes.
extends: demo_hr_depth
method: fsre_depth
