"""Converting features, functional maps and barycentric maps to maps of vertices."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric.inputs import Array, as_indices, check_choice, find_device, get_work_device
from torch_corrmetrics._metric.options import Backend
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.correspondence._core.barycentric import convert_face_rows, convert_sparse_matrices
from torch_corrmetrics.correspondence._core.batch_ops import get_pair
from torch_corrmetrics.correspondence._core.derived_maps import SOURCE_INPUTS, FeatureMetric, derive_map
from torch_corrmetrics.correspondence._core.inputs import INPUTS, Input
from torch_corrmetrics.correspondence._core.layout import count_axes, read_arrays
from torch_corrmetrics.correspondence._core.names import MapSource
from torch_corrmetrics.correspondence._core.validated_inputs import ValidatedInputs


@disable_torch_modes
def nearest_map(
    feat_a: Array,
    feat_b: Array,
    *,
    metric: FeatureMetric = "euclidean",
    n_a: Array | None = None,
    n_b: Array | None = None,
    backend: Backend = "auto",
    progress: bool = True,
    validate_args: bool = True,
) -> Tensor | list[Tensor]:
    """The map `p2p21` that sends each vertex of B to the vertex of A with the nearest feature.

    Distances are exact, and the lowest index wins a tie. The memory is bounded, whatever `n_a` and `n_b` are.

    Args:
        feat_a: `[n_a, c]`, or a batch of them.
        feat_b: `[n_b, c]`, or a batch of them.
        metric: `"euclidean"` or `"cosine"`.
        n_a: the true vertex counts of a padded batch.
        n_b: the same for B.
        backend: the implementation of the search.
        progress: whether a long computation shows a progress bar on a terminal.
        validate_args: `False` skips the check for NaN and inf.

    Returns:
        int64 `[n_b]`; for a stacked batch `[batch, n_b]`, padded with −1; a list if `feat_b` is one.

    Example:
        >>> nearest_map([[0.0], [1.0], [3.0]], [[2.9], [0.5], [1.2]])
        tensor([2, 0, 1])
    """
    check_choice("metric", metric, FeatureMetric)
    inputs = {"feat_b": feat_b, "feat_a": feat_a, "n_a": n_a, "n_b": n_b}
    context = ExecutionContext(backend, progress=progress)
    return _derive_maps(inputs, "features", metric, "feat_b", context, validate_args)


@disable_torch_modes
def point_map(
    fmap12: Array,
    evecs_a: Array,
    evecs_b: Array,
    *,
    adjoint: bool = False,
    n_a: Array | None = None,
    n_b: Array | None = None,
    backend: Backend = "auto",
    progress: bool = True,
    validate_args: bool = True,
) -> Tensor | list[Tensor]:
    """The map `p2p21` of a functional map: for each row of `evecs_b`, the nearest row of `evecs_a @ fmap12.T`.

    Args:
        fmap12: `[k_b, k_a]`, or a batch of them.
        evecs_a: `[n_a, k_a]` Laplacian eigenvectors, or a batch of them. Further columns are ignored.
        evecs_b: `[n_b, k_b]`, likewise.
        adjoint: instead take, for each row of `evecs_b @ fmap12`, the nearest row of `evecs_a`.
        n_a: the true vertex counts of a padded batch.
        n_b: the same for B.
        backend: the implementation of the search.
        progress: whether a long computation shows a progress bar on a terminal.
        validate_args: `False` skips the check for NaN and inf.

    Returns:
        As `nearest_map` does; a list if `evecs_b` is one.

    Example:
        >>> point_map([[-1.0]], [[0.0], [1.0], [3.0]], [[-2.9, 7.0], [-1.2, 7.0]])
        tensor([2, 1])
    """
    check_choice("adjoint", adjoint, (True, False))
    inputs = {"evecs_b": evecs_b, "evecs_a": evecs_a, "fmap12": fmap12, "n_a": n_a, "n_b": n_b}
    context = ExecutionContext(backend, progress=progress)
    return _derive_maps(inputs, "fmap_adjoint" if adjoint else "fmap", "euclidean", "evecs_b", context, validate_args)


@disable_torch_modes
def snap_to_vertices(barycentric: Array, faces: Array | None = None) -> Tensor | list[Tensor]:
    """The map `p2p21` that sends each vertex of B to the vertex with the largest weight. The first wins a tie.

    Args:
        barycentric: `[n_b, 4]` rows of a face of A (−1 is unmatched) and three weights; or sparse `[n_b, n_a]` weights,
            where an empty row is unmatched; or a batch of either.
        faces: A's `[m, 3]` faces, or a batch of them. Sparse weights need none.

    Returns:
        int64 `[n_b]`, with −1 where unmatched; `[batch, n_b]` for a stacked batch; a list if `barycentric` is one.

    Example:
        >>> snap_to_vertices([[1, 0.2, 0.7, 0.1], [-1, 0, 0, 0]], [[0, 1, 2], [0, 2, 3]])
        tensor([ 2, -1])
    """
    device = find_device(barycentric, faces)
    work_device = get_work_device(device)
    entries = read_arrays("barycentric", barycentric, INPUTS["barycentric_ba"])
    face_arrays = [] if faces is None else read_arrays("faces", faces, Input(("m", "3")))
    if faces is not None and len(face_arrays) not in (1, len(entries)):
        raise ValueError(f"`faces` has a batch of {len(face_arrays)}, but `barycentric` has a batch of {len(entries)}.")
    maps = []
    for pair_index, entry in enumerate(entries):
        if entry.is_sparse:
            barycentric_map = convert_sparse_matrices("barycentric", [entry.to(work_device)], validate=True)
        elif faces is None:
            raise ValueError("A dense `barycentric` refers to the faces of A, but `faces` is None.")
        else:
            pair_faces = as_indices("faces", get_pair(face_arrays, pair_index)).to(work_device)
            if pair_faces.shape[1] != 3:
                raise ValueError(f"`faces` must have the shape [m, 3], but has {list(pair_faces.shape)}.")
            barycentric_map = convert_face_rows("barycentric", entry.to(work_device)[None], [pair_faces], validate=True)
        maps.append(barycentric_map.snap_to_vertices()[0].to(device))
    if isinstance(entries, list):
        return maps
    if not maps:
        return torch.empty(entries.shape[:2], dtype=torch.int64, device=device)
    return maps[0] if count_axes(barycentric) == 2 else torch.stack(maps)


def _derive_maps(
    inputs: dict[str, Any],
    source: MapSource,
    metric: FeatureMetric,
    name_on_b: str,
    context: ExecutionContext,
    validate: bool,
) -> Tensor | list[Tensor]:
    """Return the maps in the form of the input `name_on_b`: a list, a padded stack or one vector."""
    check_choice("backend", context.backend, Backend)
    inputs = {name: value for name, value in inputs.items() if value is not None or name in SOURCE_INPUTS[source]}
    device = find_device(*inputs.values())
    batch = ValidatedInputs(inputs, INPUTS, get_work_device(device), validate, context)
    entry_on_b = batch.entries[name_on_b]
    maps = derive_map(batch, source, metric) if batch.size else torch.empty(0, 0, dtype=torch.int64)
    maps = maps.to(device)
    if isinstance(entry_on_b, list):
        return [maps[pair_index, : batch.get_length("n_b", pair_index)] for pair_index in range(batch.size)]
    if all(count_axes(inputs[name]) == 2 for name in batch.entries):
        return maps[0]
    return pad(maps, (0, entry_on_b.shape[1] - maps.shape[1]), value=-1)
