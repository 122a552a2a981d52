# accelerate launch recipes/action_recognition.py --config quick --data YOUR_DATA
# A small ActionMAE for a few hundred clips from any sensors, in minutes on a CPU. Images become frozen features.
frozen_encoder: timm/resnet18.tv_in1k
keypoint_encoder: motion
normalise_keypoints: true
image_size: 112
num_frames: 16
width: 64
heads: 4
layers: 1
memory_tokens: 1
dropout: 0.1
drop_path: 0
flip: 0
jitter: 0
batch_size: 16
max_steps: 1500
lr: 2e-3
lr_batch_size: 0
weight_decay: 0.05
max_grad_norm: 1
log_every: 100
save_every: 500
# Empty: with a test split all the other clips train, and without one a fifth is held out.
val_size:
# A few held-out clips cannot pick the best step, so the last one counts.
eval_every: 0
