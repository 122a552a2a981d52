# accelerate launch recipes/depth_estimation.py --config demo_depth_hints
# A small DepthHints learns the demo's scenes.
extends: demo
method: depth_hints
demo_frames: 1
