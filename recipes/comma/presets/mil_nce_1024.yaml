# The command of mil_nce.yaml with --config mil_nce_1024. Its authors report YouCook2 R@10 of 34.6%.
extends: mil_nce
batch_size: 1024
epochs: 300
