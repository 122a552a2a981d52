"""VLTVG (Yang et al., CVPR 2022): the box that a phrase names, by verification and iterative reasoning."""
