# accelerate launch recipes/depth_estimation.py --config monodepth2_large --data KITTI/ --weights RUN/final
# Niantic's 320x1024 models: five more epochs on a 192x640 run that was stopped with --epochs 10.
height: 320
width: 1024
batch_size: 12
epochs: 5
lr: 1e-5
protocol: kitti_niantic
sync_batchnorm: true
eval_first: true
log_every: 100
