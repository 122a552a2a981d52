# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config refcocog_google --data DATA/ --detr FILE
# RefCOCOg (Google), ResNet-50. The authors report 72.53 on val, starting from detr-r50-gref.pth (--detr).
dataset: gref
backbone: resnet50
crop: 0.5
flip: 0.5
