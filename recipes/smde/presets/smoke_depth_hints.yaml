# accelerate launch recipes/depth_estimation.py --config smoke_depth_hints
# Six steps of a tiny DepthHints, to compare runs number for number.
extends: smoke
method: depth_hints
supervision: stereo
demo_frames: 1
