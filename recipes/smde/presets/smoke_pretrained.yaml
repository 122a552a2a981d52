# accelerate launch recipes/depth_estimation.py --config smoke_pretrained
# Six steps of a tiny random Depth Anything on stereo pairs, to compare runs number for number.
extends: smoke
method: pretrained
supervision: stereo
demo_frames: 1
height: 42
width: 42
automask: false
