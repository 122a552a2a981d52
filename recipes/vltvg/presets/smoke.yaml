# accelerate launch recipes/visual_grounding.py --config smoke
# Six steps in seconds, with augmentation and without dropout, for comparing two runs number for number.
# The backbone, the encoder and BERT are frozen for the first three.
data: demo
demo_train: 26
demo_held_out: 11
detr: none
backbone: tiny
text_encoder: tiny
image_size: 64
width: 16
heads: 2
feedforward: 32
encoder_layers: 1
decoder_stages: 2
decoder_heads: 2
decoder_feedforward: 32
dropout: 0
batch_size: 8
epochs: 2
lr: 3e-4
backbone_lr: 1e-4
encoder_lr: 2e-4
bert_lr: 5e-5
lr_drop: 1
lr_drop_factor: 0.8
freeze_epochs: 1
log_every: 1
