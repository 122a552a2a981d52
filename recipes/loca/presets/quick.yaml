# accelerate launch recipes/object_counting.py --config quick --data YOUR_DATA
# A point head on a frozen backbone, from five or more labelled images, in minutes on a CPU.
method: points
backbone: timm/resnet18.tv_in1k
dropout: 0.3
batch_size: 8
epochs: 6
lr: 3e-3
weight_decay: 0.05
warmup_steps: 40
lr_schedule: cosine
max_grad_norm: 0
log_every: 50
# A few validation images cannot pick the best step, so the last one counts.
eval_every: 0
