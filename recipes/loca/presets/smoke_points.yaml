# accelerate launch recipes/object_counting.py --config smoke_points
# Six steps of the point head in seconds, for comparing two runs number for number.
method: points
data: demo
demo_train: 3
demo_held_out: 11
backbone: tiny
views: 3
crops: 26
dropout: 0
batch_size: 8
epochs: 2
lr: 3e-4
lr_drop: 1
lr_drop_factor: 0.8
log_every: 1
