# accelerate launch recipes/depth_estimation.py --config smoke_epc_depth
# Six steps of a tiny EPCDepth, to compare runs number for number.
extends: smoke_depth_hints
method: epc_depth
height: 64
width: 64
min_depth: 2.5  # no window then leaves the image, where round-off would pick the best output
max_depth: 50
loss_weights: [distill=0.1]  # untrained outputs still tie at a few pixels
