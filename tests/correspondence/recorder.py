"""A record of the torch operations that some code runs."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperationRecorder(TorchDispatchMode):
    """Counts each operation that is not a view, and tracks the largest tensor that any returns."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.max_element_count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.counts[function.overloadpacket.__name__] += 1
            if isinstance(result, torch.Tensor):
                self.max_element_count = max(self.max_element_count, result.numel())
        return result
