"""Faster kernels for a CPU. The layers of `nn/` choose them; recipes do not import them."""
