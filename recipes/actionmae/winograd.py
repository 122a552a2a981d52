"""`convolve` lives in `common.nn.convolution`. Programs that import it from here keep working."""

from common.nn.convolution import convolve

__all__ = ["convolve"]
