# accelerate launch recipes/depth_estimation.py --config smoke_diffnet
# Six steps of a tiny DIFFNet, to compare runs number for number.
extends: smoke_hr_depth
method: diffnet
