# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/action_recognition.py --config nw_ucla --data multiview_action/
# Views 1 and 2 train and view 3 tests, with the settings of NTU 60. Not run to the end here.
extends: ntu60
