"""Loading of shapes, with bounded caches."""

from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_corrmetrics.geometry import Shape
from torch_corrmetrics.geometry.cache import BoundedCache
from torch_corrmetrics.io.mesh_files import read_mesh

MAX_MESH_BYTES = 2**31  # of cached vertices and faces
MAX_CACHED_SHAPES_B = 256


class ShapeCache:
    """Reads each mesh once, as far as `MAX_MESH_BYTES` allows.

    Attributes:
        get_shape_a: returns a path's `Shape`. A shape keeps its geodesic distances, and the pairs are sorted by A, so
            only the latest is cached.
        get_shape_b: the same for B, on which little is computed.
        count_vertices: returns a path's vertex count.
    """

    def __init__(self, geodesics: Any, device: torch.device) -> None:
        self._geodesics = geodesics
        self._device = device
        self._meshes: BoundedCache[tuple[np.ndarray, np.ndarray]] = BoundedCache(MAX_MESH_BYTES)
        self.get_shape_a = lru_cache(1)(self._create_shape)
        self.get_shape_b = lru_cache(MAX_CACHED_SHAPES_B)(self._create_shape)
        self.count_vertices = cache(lambda path: len(self._get_mesh(path)[0]))

    def get_faces(self, path: Path) -> np.ndarray:
        """Return the triangles `[m, 3]`."""
        return self._get_mesh(path)[1]

    def _create_shape(self, path: Path) -> Shape:
        vertices, faces = self._get_mesh(path)
        return Shape(vertices, faces, geodesics=self._geodesics).to(self._device)

    def _get_mesh(self, path: Path) -> tuple[np.ndarray, np.ndarray]:
        mesh = self._meshes.get(path)
        if mesh is None:
            mesh = read_mesh(path)
            self._meshes.put(path, mesh, sum(array.nbytes for array in mesh))
        return mesh
