# accelerate launch recipes/depth_estimation.py --config demo_packnet
# A small PackNet learns the demo's scenes.
extends: demo_hr_depth
method: packnet
