# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config flickr30k --data DATA/
# Flickr30k Entities, ResNet-50. The authors report 79.18 on test, starting from detr-r50-referit.pth (--detr).
dataset: flickr
backbone: resnet50
crop: 0.5
flip: 0.5
