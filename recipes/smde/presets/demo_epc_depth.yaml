# accelerate launch recipes/depth_estimation.py --config demo_epc_depth
# A small EPCDepth learns the demo's scenes.
extends: demo_depth_hints
method: epc_depth
height: 64
batch_size: 4
epochs: 3
lr_drops: [2]
