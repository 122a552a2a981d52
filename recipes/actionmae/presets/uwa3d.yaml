# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/action_recognition.py --config uwa3d --data UWA3DII/
# Views 3 and 4 train and views 1 and 2 test, with the settings of NTU 60. Not run to the end here.
extends: ntu60
skip_bad_samples: true  # five clips have only one of the two modalities
