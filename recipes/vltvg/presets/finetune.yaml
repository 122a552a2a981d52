# accelerate launch recipes/visual_grounding.py --config finetune --data phrases.csv
# Fine-tunes a whole zero-shot detector, for a GPU and thousands of phrases. These are usual values
# for a pretrained transformer: they have not been tuned on any data.
method: detector
finetune: true
batch_size: 16
epochs: 10
lr: 1e-3
detector_lr: 5e-6
weight_decay: 1e-4
warmup_steps: 100
lr_drop: 7
max_grad_norm: 1
eval_first: true
