# accelerate launch recipes/depth_estimation.py --config smoke_r_msfm
# Six steps of a tiny R-MSFM, to compare runs number for number.
extends: smoke_hr_depth
method: r_msfm
height: 40
width: 40
