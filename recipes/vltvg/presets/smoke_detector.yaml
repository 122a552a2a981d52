# accelerate launch recipes/visual_grounding.py --config smoke_detector
# Six steps of fine-tuning a tiny, untrained OWL-ViT, for comparing two runs number for number.
data: demo
demo_train: 26
demo_held_out: 11
method: detector
detector: tiny
finetune: true
batch_size: 8
epochs: 2
lr: 3e-4
detector_lr: 1e-4
lr_drop: 1
lr_drop_factor: 0.8
eval_first: false
log_every: 1
