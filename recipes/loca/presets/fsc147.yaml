# accelerate launch --config_file accelerate_configs/ddp.yaml recipes/object_counting.py --config fsc147 --data FSC147/
# The paper's few-shot run. The paper reports test MAE 10.79.
backbone: swav
num_exemplars: 3
batch_size: 8
epochs: 200
