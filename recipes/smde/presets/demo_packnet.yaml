# accelerate launch recipes/depth_estimation.py --config demo_packnet
# A small PackNet learns the demo's scenes.
extends: demo_hr_depth
method: packnet
min_depth: 0.03
max_depth: 0
