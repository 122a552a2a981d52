# accelerate launch recipes/object_counting.py --config carpk --mode eval --data CARPK_devkit/ --weights FSC147_RUN/best
# The cross-dataset protocol: twelve cars from training images are the exemplars for every test image.
extends: fsc147
shared_exemplars: 12
