# accelerate launch recipes/narration_grounding.py --config demo_mil_nce
# The dual encoder learns to find a scene among 300 unseen ones from a description of its shapes.
extends: demo
model: mil_nce
candidates: 2
batch_size: 32
epochs: 4
lr: 5e-3
scores: retrieval
