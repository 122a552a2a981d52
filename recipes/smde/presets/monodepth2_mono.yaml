# accelerate launch recipes/depth_estimation.py --config monodepth2_mono --data KITTI/ --train_list train_zhou_list.txt
# From video alone, as in Niantic's release. The paper reports abs_rel 0.115 with median scaling.
method: monodepth2
supervision: mono
height: 192
width: 640
batch_size: 12
epochs: 20
lr_drops: [15]
protocol: kitti_niantic
sync_batchnorm: true
eval_first: true
log_every: 100
