# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/action_recognition.py --config ntu60_baseline --data NTU/
# The model without an autoencoder. Add --modulation 1 for gradient modulation. Not run to the end here.
extends: ntu60
model: baseline
lr_batch_size: 32  # this script of the authors scales by the global batch, which gives a peak of 2e-4
