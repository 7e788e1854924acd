import pytest

from torch_corrmetrics.geometry.cache import ROW_CACHE
from torch_corrmetrics.geometry.mesh import MESH_CACHE


@pytest.fixture(autouse=True)
def _empty_caches():
    MESH_CACHE.clear()
    ROW_CACHE.clear()
