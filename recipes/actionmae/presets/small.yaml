# accelerate launch recipes/action_recognition.py --config small --data my_clips/
# A starting point for a few hundred clips of your own: ResNet-18 from ImageNet, on every modality that they have.
size: tiny
image_size: 112
num_frames: 8
width: 256
skeleton_layers: 4
centre_skeleton: true
cache_frames: true
val_size: 0.2
augment_per: clip
flip: 0
jitter: 0
batch_size: 8
epochs: 30
lr: 3e-4
lr_batch_size: 8
warmup_epochs: 2
lr_drop: 22
max_grad_norm: 1
