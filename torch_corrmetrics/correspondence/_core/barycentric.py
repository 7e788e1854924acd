"""Converting the two forms of a barycentric map to vertices and weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._metric.inputs import as_indices
from torch_corrmetrics.correspondence._core.batch_ops import gather_rows, get_pair, pad_arrays
from torch_corrmetrics.correspondence._core.inputs import MissingInputError
from torch_corrmetrics.correspondence._core.layout import is_sparse
from torch_corrmetrics.correspondence._core.validated_inputs import ValidatedInputs

WEIGHT_TOLERANCE = 2e-3  # accepts weights that were saved with three decimals


class BarycentricMap(NamedTuple):
    """The image of each vertex of B as a weighted mean of three vertices of A."""

    corners: Tensor  # int64 `[batch or 1, n_b, 3]`; −1 in the rows that are unmatched or padding
    weights: Tensor  # float64 `[batch or 1, n_b, 3]`; each row is non-negative and sums to 1

    def snap_to_vertices(self) -> Tensor:
        """Return the corner with the largest weight, as `[batch or 1, n_b]`. The first corner wins a tie."""
        positions = self.weights.argmax(2, keepdim=True).expand(len(self.corners), -1, -1)
        return self.corners.gather(2, positions).squeeze(2)


def read_barycentric_map(inputs: ValidatedInputs) -> BarycentricMap:
    """Convert the input `barycentric_ba` of a batch."""
    name = "barycentric_ba"
    if is_sparse(inputs.entries[name]):
        matrices = [inputs.item(name, pair_index) for pair_index in range(inputs.count_distinct(name))]
        return convert_sparse_matrices(name, matrices, inputs.validate)
    for width in inputs.sizes["4"]:
        _check_width(name, width)
    faces = [shape.faces for shape in inputs.shapes("shape_a")] if "shape_a" in inputs else [None]
    if any(shape_faces is None for shape_faces in faces):
        raise MissingInputError(f"`{name}` refers to the faces of A, so it needs a `shape_a` that has faces.")
    rows = inputs.get_stack(name, slice(0, inputs.size))
    if len(inputs.sizes["n_b"]) > 1:
        rows = rows.masked_fill(inputs.get_identity("n_b").unsqueeze(2) < 0, -1)
    return convert_face_rows(name, rows, faces, inputs.validate)  # type: ignore[arg-type]


def convert_face_rows(name: str, rows: Tensor, faces: list[Tensor], validate: bool) -> BarycentricMap:
    """Convert `[batch or 1, n_b, 4]` rows of a face index and three weights. `faces` has an item per pair, or one."""
    _check_width(name, rows.shape[2])
    face_indices = as_indices(f"{name}[:, 0]", rows[:, :, 0], validate)
    if validate:
        _check_face_range(name, face_indices, [len(shape_faces) for shape_faces in faces])
    is_unmatched = face_indices.unsqueeze(2) < 0
    corners = gather_rows(pad_arrays(faces), face_indices, has_missing=True).masked_fill_(is_unmatched, -1)
    return BarycentricMap(corners, _normalize_weights(name, rows[:, :, 1:].double(), is_unmatched, validate))


def convert_sparse_matrices(name: str, matrices: list[Tensor], validate: bool) -> BarycentricMap:
    """Convert `[n_b, n_a]` matrices with up to three weights in a row. An empty row is unmatched."""
    corners, weights = zip(*(_extract_row_entries(name, matrix) for matrix in matrices), strict=True)
    corner_stack = pad_arrays(list(corners), -1)
    is_unmatched = corner_stack[:, :, :1] < 0
    return BarycentricMap(corner_stack, _normalize_weights(name, pad_arrays(list(weights)), is_unmatched, validate))


def _extract_row_entries(name: str, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the columns and values of each row's nonzero entries, as `[n_b, 3]` each."""
    matrix = matrix.to_sparse_coo().double().coalesce()
    is_nonzero = matrix.values() != 0
    rows, columns = matrix.indices()[:, is_nonzero]
    positions = torch.arange(len(rows), device=rows.device) - torch.searchsorted(rows, rows)
    if len(overfull_rows := rows[positions > 2]):
        raise ValueError(
            f"A sparse `{name}` must have at most 3 weights in a row, but row {int(overfull_rows[0])} has "
            f"{int((rows == overfull_rows[0]).sum())}. Pass a soft map as `soft_perm_ba`."
        )
    corners = rows.new_full((len(matrix), 3), -1).index_put_((rows, positions), columns)
    weights = matrix.values().new_zeros(len(matrix), 3).index_put_((rows, positions), matrix.values()[is_nonzero])
    return corners.where(corners >= 0, corners[:, :1]), weights  # an absent corner repeats the first, with weight 0


def _normalize_weights(name: str, weights: Tensor, is_unmatched: Tensor, validate: bool) -> Tensor:
    weights = weights.masked_fill(is_unmatched, 1 / 3)
    if validate:
        is_valid = ((weights.sum(2) - 1).abs() <= WEIGHT_TOLERANCE) & (weights >= -WEIGHT_TOLERANCE).all(2)
        if not is_valid.all():
            pair_index, row = (~is_valid).nonzero()[0].tolist()
            pair_note = f" of pair {pair_index}" if len(weights) > 1 else ""
            raise ValueError(
                f"The weights in each row of `{name}` must be non-negative and sum to 1, but row {row}{pair_note} has "
                f"{weights[pair_index, row].tolist()}."
            )
    weights.clamp_(min=0)
    return weights.div_(weights.sum(2, keepdim=True))


def _check_width(name: str, width: int) -> None:
    if width != 4:
        raise ValueError(
            f"A dense `{name}` must have 4 columns, a face index and three weights, but has {width}. "
            "An [n_b, n_a] matrix of weights must be sparse."
        )


def _check_face_range(name: str, face_indices: Tensor, face_counts: list[int]) -> None:
    limits = torch.tensor(face_counts).to(face_indices.device, non_blocking=True).unsqueeze(1)
    is_invalid = (face_indices < -1) | (face_indices >= limits)
    if not is_invalid.any():
        return
    pair_index, row = is_invalid.nonzero()[0].tolist()
    pair_faces = get_pair(face_indices, pair_index)
    face_count = get_pair(face_counts, pair_index)
    pair_note = f" of pair {pair_index}" if len(is_invalid) > 1 else ""
    hint = " It looks 1-based: subtract 1." if pair_faces.max() == face_count else ""
    raise ValueError(
        f"The first column of `{name}` must hold faces of A, from 0 to {face_count - 1}, or −1, but holds the face "
        f"{int(pair_faces[row])} in row {row}{pair_note}.{hint}"
    )
