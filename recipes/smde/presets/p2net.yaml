# python recipes/depth_estimation.py --config p2net --mode eval --weights model.pth --data NYUv2/
# The toolbox reports abs_rel 0.149 for the authors' weights, with median scaling and --max_depth 100.
method: p2net
height: 288
width: 384
