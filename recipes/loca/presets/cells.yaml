# accelerate launch recipes/object_counting.py --config cells --data adipocyte_data/
# Zero-shot counting of one kind of cell from dot images of about 150 pixels, on a CPU.
backbone: timm/resnet18.a1_in1k
zero_shot: true
image_size: 152
object_size: 16
val_size: 30
encoder_layers: 1
dropout: 0
batch_size: 4
epochs: 24
lr: 1e-4
warmup_steps: 10
lr_drop: 9
tiling: 0
jitter: 0
eval_every: 51
save_every: 51
