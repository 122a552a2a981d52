# accelerate launch recipes/depth_estimation.py --config demo_hr_depth
# A small HR-Depth learns the demo's scenes.
extends: demo_video
method: hr_depth
height: 64
