# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config refcocog_google_r101 --data DATA/ --detr FILE
# RefCOCOg (Google), ResNet-101. The authors report 72.98 on val, starting from detr-r101-gref.pth (--detr).
extends: refcocog_google
backbone: resnet101
