# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config refcoco_plus_r101 --data DATA/ --detr FILE
# RefCOCO+, ResNet-101. The authors report 74.19 on val, starting from detr-r101-unc.pth (--detr).
extends: refcoco_plus
backbone: resnet101
