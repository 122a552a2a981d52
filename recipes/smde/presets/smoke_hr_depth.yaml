# accelerate launch recipes/depth_estimation.py --config smoke_hr_depth
# Six steps of a tiny HR-Depth, to compare runs number for number.
extends: smoke
method: hr_depth
supervision: mono
height: 64
width: 64
