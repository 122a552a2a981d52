# python recipes/visual_grounding.py --config quick --data phrases.csv
# Adapts a zero-shot detector to your phrases on a CPU. The detector stays frozen and sees each image
# once, and a small ranker learns which of its boxes you mean.
method: detector
finetune: false
val_size: 0.2
batch_size: 32
max_steps: 200
lr: 0.01
weight_decay: 0.1
warmup_steps: 20
lr_drop_factor: 1
max_grad_norm: 0
eval_first: true
eval_every: 50
save_every: 100
log_every: 50
