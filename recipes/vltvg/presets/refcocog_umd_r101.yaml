# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config refcocog_umd_r101 --data DATA/ --detr FILE
# RefCOCOg (UMD), ResNet-101. The authors report 74.18 on test, starting from detr-r101-gref.pth (--detr).
extends: refcocog_umd
backbone: resnet101
