# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config flickr30k_r101 --data DATA/
# Flickr30k Entities, ResNet-101. The authors report 79.84 on test, starting from detr-r101-referit.pth (--detr).
extends: flickr30k
backbone: resnet101
