"""The functional form of every metric, and the functions that have no class. `__init__.pyi` lists them."""

import torch_corrmetrics
from torch_corrmetrics import _exports

__all__ = sorted(_exports.FUNCTIONS)
globals().update({name: getattr(torch_corrmetrics, name) for name in __all__})
