# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/action_recognition.py --config ntu60 --data NTU/
# The authors' launch settings, in the repaired wiring. Not run to the end here, so there is no expected score.
protocol: ntu60_cross_subject
modalities: [rgb, depth]
size: small
fusion: sum
batch_size: 64
epochs: 200
lr_batch_size: 256  # they scale by the batch of one of their 8 GPUs, which gives a peak of 2.5e-5
warmup_epochs: 5
lr_drop: 30
extra_lr_drop: 80
flip: 0.5
jitter: 1
log_every: 20
