# accelerate launch recipes/depth_estimation.py --config smoke_epc_depth
# Six steps of a tiny EPCDepth, to compare runs number for number.
extends: smoke_depth_hints
method: epc_depth
height: 64
width: 64
