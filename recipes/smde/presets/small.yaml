# accelerate launch recipes/depth_estimation.py --config small --data recordings/
# Stereo Monodepth2 at a size that a CPU can train. Set --height and --width to your images' shape.
supervision: stereo
backbone: timm/resnet18.a1_in1k
height: 96
width: 320
batch_size: 2
epochs: 40
lr_drops: [32]
log_every: 40
