# accelerate launch recipes/action_recognition.py --config smoke
# Six steps in seconds, with augmentation and without dropout, for comparing two runs number for number.
data: demo
demo_train: 24
demo_held_out: 11
cache_frames: true
modalities: [rgb, depth, skeleton]
size: micro
image_size: 16
num_frames: 3
width: 16
heads: 2
layers: 1
skeleton_layers: 2
memory_tokens: 1
dropout: 0
drop_path: 0
freeze_norm: true
batch_size: 8
epochs: 2
lr: 4e-4
warmup_epochs: 1
lr_drop: 1
extra_lr_drop: 1
lr_drop_factor: 0.8
log_every: 1
