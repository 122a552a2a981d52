# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config refcoco_r101 --data DATA/ --detr FILE
# RefCOCO, ResNet-101. The authors report 84.77 on val, starting from detr-r101-unc.pth (--detr).
extends: refcoco
backbone: resnet101
