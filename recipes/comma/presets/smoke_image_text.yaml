# accelerate launch recipes/narration_grounding.py --config smoke_image_text
# The smoke run of the adapter, on a tiny random SigLIP that needs no download.
data: demo
demo_train: 13
demo_held_out: 11
model: image_text
image_text_model: tiny
candidates: 2
batch_size: 8
epochs: 2
lr: 1e-3
warmup_steps: 2
decay_steps: 16
scores: retrieval
eval_windows: 1
log_every: 1
