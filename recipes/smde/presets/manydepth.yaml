# python recipes/depth_estimation.py --config manydepth --mode eval --weights model.pth --data KITTI/
# ManyDepth on one frame. The toolbox reports abs_rel 0.118 for the authors' weights, with median scaling.
method: manydepth
height: 192
width: 640
kitti_camera: fixed
protocol: kitti
