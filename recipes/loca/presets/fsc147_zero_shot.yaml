# accelerate launch recipes/object_counting.py --config fsc147_zero_shot --data FSC147/
# The paper's run with three learned prototypes and no boxes.
extends: fsc147
zero_shot: true
