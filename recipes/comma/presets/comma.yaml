# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/narration_grounding.py --config comma \
#     --data HowTo100M/ --eval_data YouCook2/ --encoders s3d_howto100m.pth
# CoMMA's run: a new head on the public S3D encoders, frozen.
model: comma
batch_size: 512
epochs: 10
attention_lr: null  # the same as lr
zero_init_attention: false
warmup_steps: 5000
crop: native
flip: true
val_size: 200
eval_windows: 4
eval_clips: 1000
save_every: 2000
