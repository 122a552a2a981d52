# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config refcoco --data DATA/ --detr FILE
# RefCOCO, ResNet-50. The authors report 84.53 on val, starting from detr-r50-unc.pth (--detr).
dataset: unc
backbone: resnet50
crop: 0.5
flip: 0.5
