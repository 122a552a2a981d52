# accelerate launch recipes/object_counting.py --config small --data YOUR_DATA
# A first few-shot run on a hundred or so of your own boxed images, sized for a CPU.
backbone: timm/resnet18.a1_in1k
image_size: 192
encoder_layers: 1
dropout: 0
batch_size: 4
epochs: 10
warmup_steps: 10
lr_drop: 7
