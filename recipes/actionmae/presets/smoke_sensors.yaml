# accelerate launch recipes/action_recognition.py --config smoke_sensors
# The smoke run with the encoders of `quick`, on sensors that have their own names, and clips that lack some.
extends: smoke
demo_sensors: true
modalities: [rgb, pose, thigh, wrist]
frozen_encoder: tiny
keypoint_encoder: motion
normalise_keypoints: true
flip: 0
jitter: 0
