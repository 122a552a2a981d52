# accelerate launch recipes/object_counting.py --config cells --data YOUR_DATA
# A zero-shot LOCA for one kind of cell, from dozens of small dotted images, on a CPU.
backbone: timm/resnet18.a1_in1k
zero_shot: true
image_size: 160
encoder_layers: 1
dropout: 0
batch_size: 4
epochs: 24
lr: 1e-4
warmup_steps: 10
lr_drop: 9
tiling: 0
jitter: 0
