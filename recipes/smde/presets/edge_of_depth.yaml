# python recipes/depth_estimation.py --config edge_of_depth --mode eval --weights model.pth --data KITTI/
# The toolbox reports abs_rel 0.092 for the authors' weights, on JPEG files.
method: edge_of_depth
height: 320
width: 1024
kitti_camera: fixed
protocol: kitti
post_processing: edge
