"""VLTVG (Yang et al., CVPR 2022): finding the box that a phrase names."""
