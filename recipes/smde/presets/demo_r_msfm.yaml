# accelerate launch recipes/depth_estimation.py --config demo_r_msfm
# A small R-MSFM learns the demo's scenes.
extends: demo_video
method: r_msfm
recurrent_steps: 3
epochs: 9
lr_drops: [8]
