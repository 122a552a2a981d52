# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/narration_grounding.py --config mil_nce \
#     --data HowTo100M/ --eval_data YouCook2/ --word2vec word2vec.pth
# The parent from scratch. Its authors report YouCook2 R@10 of 32.2% for this batch and length.
model: mil_nce
video_encoder: s3d_plain
freeze_video: false
freeze_text: false
epoch_of: videos
candidates: 4
batch_size: 512
epochs: 150
optimizer: adam
lr: 1e-3
weight_decay: 0
warmup_steps: 10000
attention_lr: null
zero_init_attention: false
crop: native
flip: true
val_size: 200
scores: retrieval
eval_windows: 4
eval_clips: 4000
