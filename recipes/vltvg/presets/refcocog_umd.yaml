# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config refcocog_umd --data DATA/ --detr FILE
# RefCOCOg (UMD), ResNet-50. The authors report 73.88 on test, starting from detr-r50-gref.pth (--detr).
dataset: gref_umd
backbone: resnet50
crop: 0.5
flip: 0.5
