# accelerate launch recipes/depth_estimation.py --config demo_video
# The demo's scenes from one moving camera, so depth has no unit and is median-scaled.
extends: demo
supervision: mono
min_depth: 0.1
max_depth: 10
epochs: 7
lr_drops: [6]
log_every: 30
