"""Exact, fast, distributed metrics for shape correspondences, embeddings and manifold reconstructions."""

import lazy_loader

from torch_corrmetrics import _exports
from torch_corrmetrics._metric import migrations as _migrations

_migrations.install_import_hook()

# The exports are listed in __init__.pyi. They load on first use, so that `corrmetrics --help` need not wait for torch.
__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in _exports.FUNCTIONS]  # those belong to `functional`
