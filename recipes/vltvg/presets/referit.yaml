# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config referit --data DATA/
# ReferItGame, ResNet-50. The authors report 71.60 on test, starting from detr-r50-referit.pth (--detr).
dataset: referit
backbone: resnet50
crop: 0.5
flip: 0.5
