# accelerate launch recipes/object_counting.py --config smoke
# Six steps in seconds, with augmentation and without dropout, for comparing two runs number for number.
data: demo
demo_train: 26
demo_held_out: 11
backbone: tiny
image_size: 48
width: 32
heads: 4
encoder_layers: 1
adaptation_steps: 2
dropout: 0
batch_size: 8
epochs: 2
lr: 3e-4
backbone_lr: 1e-4
lr_drop: 1
lr_drop_factor: 0.8
log_every: 1
