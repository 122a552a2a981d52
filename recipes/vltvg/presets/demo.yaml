# accelerate launch recipes/visual_grounding.py
# A small VLTVG learns from scratch to find one of three shapes by its colour, kind and position.
# Expect an accuracy of about 0.95 on unseen scenes, and about a third with `--mode eval --shuffle_phrases`.
data: demo
detr: none
backbone: tiny
text_encoder: tiny
image_size: 64
dilation: true
width: 64
heads: 4
feedforward: 128
encoder_layers: 1
decoder_stages: 2
decoder_heads: 4
decoder_feedforward: 128
dropout: 0
batch_size: 32
epochs: 7
lr: 1e-3
backbone_lr: 3e-4
encoder_lr: 5e-4
bert_lr: 2e-4
warmup_steps: 50
lr_drop: 6
max_grad_norm: 1
freeze: [backbone]
freeze_epochs: 4
crop: 0
jitter: 0
scale: false
log_every: 50
eval_every: 500
save_every: 500
