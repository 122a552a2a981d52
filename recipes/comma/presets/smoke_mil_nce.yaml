# accelerate launch recipes/narration_grounding.py --config smoke_mil_nce
# The smoke run of the dual encoder, with several candidate captions.
extends: smoke
model: mil_nce
candidates: 3
scores: retrieval
