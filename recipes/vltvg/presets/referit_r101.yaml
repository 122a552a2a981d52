# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/visual_grounding.py --config referit_r101 --data DATA/
# ReferItGame, ResNet-101. The authors report 71.98 on test, starting from detr-r101-referit.pth (--detr).
extends: referit
backbone: resnet101
