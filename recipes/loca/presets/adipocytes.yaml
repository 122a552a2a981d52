# accelerate launch recipes/object_counting.py --config adipocytes --data adipocyte_data/
# `cells` with the sizes of Count-ception's 150-pixel adipocyte images.
extends: cells
image_size: 152
object_size: 16
val_size: 30
blank: 0
shift: 0
eval_every: 51
save_every: 51
