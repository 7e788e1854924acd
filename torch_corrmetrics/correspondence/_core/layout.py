"""Recognising the forms of a batch, and checking that the sizes of its inputs agree. Nothing here synchronizes."""

from collections.abc import Mapping
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._metric.inputs import as_dense, as_indices, as_tensor
from torch_corrmetrics.correspondence._core.batch_ops import get_pair
from torch_corrmetrics.correspondence._core.inputs import Input
from torch_corrmetrics.geometry import MeshParts, Shape, is_mesh_object, split_meshes

type Sizes = tuple[int, ...]  # one for each pair, or one for all


class InputExtent(NamedTuple):
    """The dimensions of one input."""

    name: str
    description: Input
    shape: Any  # the `torch.Size` of a stack, or a tuple with the shape of each item of a list
    may_be_padded: bool

    @property
    def is_stack(self) -> bool:
        return isinstance(self.shape, torch.Size)

    @property
    def pair_count(self) -> int:
        return self.shape[0] if self.is_stack else len(self.shape)


class Layout(NamedTuple):
    """How the inputs of a batch fit together. It is cached, so it is read-only."""

    pair_count: int
    sizes: dict[str, Sizes]  # of each axis, without padding
    axes: dict[str, tuple[str, ...]]  # of each input


def read_batch(inputs: Mapping[str, Any], descriptions: Mapping[str, Input]) -> tuple[dict[str, Any], Layout]:
    """Return each input as a stacked tensor or a list, with one entry per pair or one for all, and their layout."""
    entries: dict[str, Any] = {}
    extents: list[InputExtent] = []
    for name, value in inputs.items():
        description = descriptions[name]
        if description.kind == "count":
            counts = tuple((count,) for count in _read_counts(name, value))
            extents.append(InputExtent(name, description, counts, may_be_padded=False))
        elif description.kind == "shape":
            shapes = entries[name] = _read_shapes(name, value)
            counts = tuple((shape.n_vertices,) for shape in shapes)
            extents.append(InputExtent(name, description, counts, may_be_padded=Shape not in map(type, shapes)))
        elif not (name == "corr_a" and _is_identity(value)):
            entry = entries[name] = read_arrays(name, value, description)
            if description.sparse_axes and is_sparse(entry):
                description = description._replace(axes=description.sparse_axes)
            shape = entry.shape if isinstance(entry, Tensor) else tuple(array.shape for array in entry)
            extents.append(InputExtent(name, description, shape, may_be_padded=True))
    return entries, _compute_layout(tuple(extents), truth_axis="m" if "corr_b" in inputs else "n_b")


def read_arrays(name: str, value: Any, description: Input) -> Tensor | list[Tensor]:
    """Return an array input as a tensor with a batch axis, or as a list of tensors without one."""
    if isinstance(value, list | tuple):
        # An empty list is a batch of no pairs, except as the ground truth, where it is one pair with no rows.
        is_empty_batch = not value and description.axes != ("m",)
        if is_empty_batch or count_axes(value) > len(description.axes):
            return [_read_array(name, item, description, is_list_item=True) for item in value]
    return _read_array(name, value, description, is_list_item=False)


def count_axes(value: Any) -> int:
    """Return the number of axes of an array or a nested list. A mesh object counts as its vertices."""
    if isinstance(value, list | tuple):
        return 1 + (count_axes(value[0]) if value else 0)
    return 2 if is_mesh_object(value) else getattr(value, "ndim", 0)


def is_sparse(entry: Tensor | list[Tensor]) -> bool:
    """Return whether a stack, or any item of a list, is sparse."""
    return entry.is_sparse if isinstance(entry, Tensor) else any(array.is_sparse for array in entry)


def _is_identity(corr_a: Any) -> bool:
    """A data loader collates `"identity"` into a list."""
    if isinstance(corr_a, list | tuple):
        return len(corr_a) > 0 and all(map(_is_identity, corr_a))
    return isinstance(corr_a, str) and corr_a == "identity"


def _read_array(name: str, value: Any, description: Input, is_list_item: bool) -> Tensor:
    axes = description.axes
    tensor = as_tensor(name, value)
    if tensor.layout != torch.strided:
        if not description.sparse_axes:
            raise TypeError(f"`{name}` must be dense, but has the layout {tensor.layout}.")
        tensor = as_dense(name, tensor) if tensor.dense_dim() else tensor.to_sparse_coo()
    if tensor.ndim == len(axes):
        return tensor if is_list_item else tensor.unsqueeze(0)
    if tensor.ndim == len(axes) + 1 and not is_list_item:
        return tensor
    if tensor.ndim == len(axes) + 1 and tensor.shape[0] == 1:
        return tensor[0]
    raise ValueError(
        f"`{name}` must have the shape [{', '.join(axes)}] or [{', '.join(('batch', *axes))}], "
        f"but has {list(tensor.shape)}."
    )


def _read_counts(name: str, value: Any) -> list[int]:
    counts = as_indices(name, value)
    if counts.squeeze().ndim > 1 or bool((counts < 1).any()):
        raise ValueError(f"`{name}` must hold one positive vertex count for each pair, but is {counts.tolist()}.")
    return counts.flatten().tolist()


def _read_shapes(name: str, value: Any) -> list[Any]:
    """Return each pair's `Shape`, or its `MeshParts`, which become a `Shape` only if a metric needs one."""
    if isinstance(value, Shape):
        return [value]
    if _is_vertices_and_faces(value):
        value = SimpleNamespace(vertices=value[0], faces=value[1])
    elif isinstance(value, list | tuple) and (count_axes(value) > 2 or not value):
        return [shape for item in value for shape in _read_shapes(name, item)]
    elif not (is_mesh_object(value) or hasattr(value, "to_data_list")):
        return list(map(MeshParts, read_arrays(name, value, Input(("n", "3")))))
    try:
        return split_meshes(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"`{name}` is not a valid shape: {error}") from None


def _is_vertices_and_faces(value: Any) -> bool:
    """Return whether `value` is `(vertices, faces)` of one shape or a batch. Any other two items are two shapes."""
    if not _has_two_arrays(value):
        return False
    vertices, faces = map(_get_first_array, value)
    if is_mesh_object(vertices) or is_mesh_object(faces):
        return False
    if faces is None:
        return True
    if as_tensor("faces", faces).is_floating_point():
        return _could_be_mesh(vertices, faces)
    are_two_integer_meshes = _has_two_arrays(value[0]) and _could_be_mesh(*value[0])
    return not are_two_integer_meshes


def _has_two_arrays(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and count_axes(value[0]) >= 2


def _get_first_array(value: Any) -> Any:
    return _get_first_array(value[0]) if isinstance(value, list | tuple) and count_axes(value) > 2 else value


def _could_be_mesh(vertices: Any, faces: Any) -> bool:
    """For ambiguous dtypes: in a mesh, most faces have three distinct vertices, and they use most of the vertices."""
    if faces is None:
        return True
    corners = as_tensor("faces", faces)
    vertex_count = as_tensor("vertices", vertices).shape[-2]
    if not corners.is_cpu or corners.shape[-1:] != (3,) or not torch.equal(corners, corners.round()):
        return False
    corners = corners[corners.amax(-1) >= 0]  # without padding
    are_distinct = (corners != corners.roll(1, 1)).all(1)
    are_in_range = ((corners >= 0) & (corners <= vertex_count)).all(1)
    valid_faces = corners[are_distinct & are_in_range]
    return 2 * len(valid_faces) > len(corners) and 2 * len(valid_faces.unique()) > vertex_count


@lru_cache(maxsize=256)
def _compute_layout(extents: tuple[InputExtent, ...], truth_axis: str) -> Layout:
    axes: dict[str, tuple[str, ...]] = {"corr_a": (truth_axis,), "p2p21": ("n_b",)}  # both can be derived
    for extent in extents:
        axes[extent.name] = tuple(truth_axis if axis == "m" else axis for axis in extent.description.axes)
    layout = Layout(_find_pair_count(extents), {}, axes)
    if not layout.pair_count:
        return layout

    sources: dict[str, InputExtent] = {}  # the input that set the length of each axis
    # Counts come first, since other inputs may be padded beyond them. Inputs that may be truncated come last.
    for extent in sorted(
        extents, key=lambda extent: (extent.description.kind != "count", extent.description.is_truncated)
    ):
        input_axes = axes[extent.name]
        _check_not_column(extent, input_axes)
        item_shapes = [extent.shape[1:]] if extent.is_stack else extent.shape
        for axis, *lengths in zip(input_axes, *item_shapes, strict=True):
            sizes = tuple(lengths if len(set(lengths)) > 1 else lengths[:1])
            source = sources.get(axis)
            is_truncated = extent.description.is_truncated and axis == input_axes[-1]
            if 0 in sizes and axis != "m" and source is None:
                raise ValueError(f"`{extent.name}` is empty: it has {axis} = 0.")
            if source is None:
                layout.sizes[axis] = sizes
                sources[axis] = extent
            elif is_truncated and source.description.is_truncated:  # no functional map sets this axis
                layout.sizes[axis] = _get_smaller_sizes(sizes, layout.sizes[axis])
            else:
                may_be_longer = is_truncated or (extent.may_be_padded and source.name == axis)
                _check_sizes(extent.name, axis, sizes, source.name, layout.sizes[axis], may_be_longer)
    return layout


def _find_pair_count(extents: tuple[InputExtent, ...]) -> int:
    candidates = [extent for extent in extents if extent.description.is_prediction] or extents
    source = next((extent for extent in candidates if extent.pair_count != 1), candidates[0])
    for extent in extents:
        if extent.pair_count not in (1, source.pair_count):
            shape_note = f" (its shape is {list(extent.shape)})" if extent.is_stack else ""
            raise ValueError(
                f"`{extent.name}` has a batch of {extent.pair_count}{shape_note}, but `{source.name}` has a batch of "
                f"{source.pair_count}. An input needs one entry for each pair, or one for all."
            )
    return source.pair_count


def _get_smaller_sizes(first: Sizes, second: Sizes) -> Sizes:
    return tuple(min(get_pair(first, index), get_pair(second, index)) for index in range(max(len(first), len(second))))


def _check_not_column(extent: InputExtent, axes: tuple[str, ...]) -> None:
    if extent.is_stack and extent.pair_count > 1 and extent.shape[1:] == (1,) and axes in (("n_a",), ("n_b",)):
        raise ValueError(
            f"`{extent.name}` has the shape {list(extent.shape)}, which is a batch of shapes with one vertex each. "
            f"Flatten it to [{axes[0]}] if it is one pair's column, or else pass a list."
        )


def _check_sizes(name: str, axis: str, sizes: Sizes, source: str, expected_sizes: Sizes, may_be_longer: bool) -> None:
    pair_count = max(len(sizes), len(expected_sizes))
    for pair_index in range(pair_count):
        actual = get_pair(sizes, pair_index)
        expected = get_pair(expected_sizes, pair_index)
        if actual == expected or (may_be_longer and actual > expected):
            continue
        if source == name:
            raise ValueError(f"`{name}` must be square, but has the shape [{expected}, {actual}].")
        message = f"`{name}` has {axis} = {actual}, but `{source}` has {axis} = {expected}"
        message += f", in pair {pair_index} of the batch." if pair_count > 1 else "."
        if axis == "n_b" and "corr_a" in (name, source):
            message += " Without `corr_b`, `corr_a` must have one entry for each vertex of B."
        elif axis in ("n_a", "n_b") and source != axis:
            message += " The map goes from B to A; a padded batch gives its true vertex counts as `n_a` and `n_b`."
        raise ValueError(message)
