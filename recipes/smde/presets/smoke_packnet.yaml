# accelerate launch recipes/depth_estimation.py --config smoke_packnet
# Six steps of a tiny PackNet, to compare runs number for number.
extends: smoke_hr_depth
method: packnet
automask: false  # with a pose near rest, round-off would decide it
