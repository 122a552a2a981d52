# accelerate launch recipes/depth_estimation.py --config smoke_fsre_depth
# Six steps of a tiny FSRE-Depth, to compare runs number for number.
extends: smoke_hr_depth
method: fsre_depth
