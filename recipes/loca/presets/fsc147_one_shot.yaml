# accelerate launch recipes/object_counting.py --config fsc147_one_shot --data FSC147/
# The paper's run with each image's first box alone.
extends: fsc147
num_exemplars: 1
