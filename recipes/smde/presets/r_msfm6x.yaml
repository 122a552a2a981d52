# accelerate launch recipes/depth_estimation.py --config r_msfm6x --data KITTI/ --train_list train_zhou_list.txt
# Six steps on ResNet-50, at 320x1024. The paper's abs_rel 0.103 needs a depth-consistency loss,
# which is neither in the toolbox nor here.
extends: r_msfm6
backbone: resnet50
height: 320
width: 1024
