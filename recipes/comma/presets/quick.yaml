# accelerate launch recipes/narration_grounding.py --config quick --data YOUR_VIDEOS
# Adapts a pretrained image-text model to your captions, from cached features, on a CPU.
model: image_text
min_time: 0
max_steps: 200
lr: 1e-4
scores: retrieval
eval_clips: 1000
eval_first: true  # so best/ is never worse on validation than the model that it starts from
eval_every: 50
save_every: 50
keep_checkpoints: 3
