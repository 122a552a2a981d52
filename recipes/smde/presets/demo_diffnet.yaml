# accelerate launch recipes/depth_estimation.py --config demo_diffnet
# A small DIFFNet learns the demo's scenes.
extends: demo_hr_depth
method: diffnet
