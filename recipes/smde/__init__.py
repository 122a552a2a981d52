"""Self-supervised monocular depth estimation: the methods of the SMDE-Pytorch toolbox."""
