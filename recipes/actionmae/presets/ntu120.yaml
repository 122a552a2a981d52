# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/action_recognition.py --config ntu120 --data NTU/
# The paper is quoted with top-1 0.915 from both modalities, 0.847 from RGB and 0.870 from depth. Not reproduced here.
extends: ntu60
protocol: ntu120_cross_subject
