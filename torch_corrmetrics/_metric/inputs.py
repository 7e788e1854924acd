"""Converts users' inputs to tensors, and validates the inputs and options that all families share."""

import math
import numbers
import sys
import warnings
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, Protocol, TypeAliasType, Union, get_args, get_origin

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.sparse import csr


class _SupportsArray(Protocol):
    def __array__(self) -> Any: ...


class _SparseArray(Protocol):
    def tocoo(self) -> Any: ...


# Not `Sequence`, which includes `str`: a type checker would then accept a misspelled `corr_a="identity"`.
type Array = Tensor | np.ndarray | list[Any] | tuple[Any, ...] | range | _SupportsArray | _SparseArray

CPU = torch.device("cpu")
# torch implements few operations for these unsigned dtypes.
_SIGNED_DTYPES = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


def as_tensor(name: str, value: Any) -> Tensor:
    """Return the input `name` as a real tensor on the device where it is. Masked entries become NaN.

    The result may share the caller's memory, so it must not be modified.
    """
    value = unwrap_tensors(name, value)
    if hasattr(value, "__dask_graph__"):  # NumPy cannot read one with sparse chunks
        value = value.compute()
    if isinstance(value, Tensor):
        tensor = value.detach() if value.requires_grad else value
    elif isinstance(value, list | tuple) and value and all(isinstance(row, Tensor) for row in value):
        shapes = {tuple(row.shape) for row in value}
        if len(shapes) > 1:
            raise ValueError(f"`{name}` must be rectangular, but its rows have the shapes {sorted(shapes)}.")
        tensor = torch.stack(list(value)).detach()
    elif hasattr(value, "to_memory") and hasattr(value, "format"):  # the sparse matrix of an AnnData on disk
        tensor = _convert_scipy_sparse(name, value.to_memory())
    elif hasattr(value, "tocoo"):
        tensor = _convert_scipy_sparse(name, value)
    else:
        tensor = _convert_array_like(name, value)

    if tensor.is_complex():
        raise TypeError(f"`{name}` must hold real numbers, but has dtype {tensor.dtype}.")
    if tensor.dtype in _SIGNED_DTYPES:
        signed = tensor.to(_SIGNED_DTYPES[tensor.dtype])
        has_overflow = tensor.dtype == torch.uint64 and bool((signed < 0).any())
        return tensor.double() if has_overflow else signed
    is_float8 = tensor.itemsize == 1 and tensor.is_floating_point()
    return tensor.bfloat16() if is_float8 else tensor


def unwrap_tensors(name: str, value: Any) -> Any:
    """Replace the tensor subclasses of tensor parallelism with plain tensors, also in a list or dict of tensors."""
    if isinstance(value, Tensor):
        return value if type(value) is Tensor else _unwrap_tensor(name, value)
    if type(value) is dict:
        return {key: unwrap_tensors(f"{name}[{key!r}]", entry) for key, entry in value.items()}
    if type(value) in (list, tuple) and value and isinstance(value[0], Tensor | dict | tuple):
        return type(value)(unwrap_tensors(name, entry) for entry in value)
    return value


def _unwrap_tensor(name: str, tensor: Any) -> Tensor:
    # Importing these modules is slow, and their classes have no instances before something else has imported them.
    if (dtensors := sys.modules.get("torch.distributed.tensor")) and isinstance(tensor, dtensors.DTensor):
        for axis, placement in enumerate(tensor.placements):
            if not placement.is_replicate() and tensor.device_mesh.size(axis) > 1:
                raise TypeError(
                    f"`{name}` is a DTensor with the placements {tensor.placements}, so reading it needs a collective. "
                    "Pass its `.full_tensor()` on every rank, or its `.to_local()` if all inputs are sharded by rows."
                )
        tensor = tensor.to_local()
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(tensor, collectives.AsyncCollectiveTensor):
        return tensor.trigger_wait()
    return tensor


def as_dense(name: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, or a dense copy if it is sparse."""
    if tensor.layout == torch.strided:
        return tensor
    check_fits(tensor.numel() * tensor.itemsize, tensor.device, f"A dense copy of `{name}`")
    return tensor.to_dense()


def _convert_scipy_sparse(name: str, matrix: Any) -> Tensor:
    if matrix.ndim != 2:
        return as_tensor(name, matrix.toarray())
    matrix = matrix.tocsr()
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    offsets = as_tensor(name, matrix.indptr)
    column_indices = as_tensor(name, matrix.indices)
    return csr.from_parts(offsets, column_indices, as_tensor(name, matrix.data), matrix.shape[1])


def _convert_array_like(name: str, value: Any) -> Tensor:
    if hasattr(value, "obsm"):  # NumPy would read an AnnData row by row, which takes very long
        raise TypeError(f"`{name}` must be an array, but is an AnnData. Pass its `.X`, a layer or an `.obsm` entry.")
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ma.MaskedArray):
        value = np.ma.asarray(value)  # np.asarray would drop the masks
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array = np.asarray(value)
        if array.dtype == object:  # from a data frame of mixed dtypes, or from a column of vectors
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise ValueError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        description = f"dtype {array.dtype}" if array.ndim else repr(value)[:80]
        raise TypeError(f"`{name}` must be a tensor, array or nested list of real numbers, but got {description}.")
    if array.dtype.itemsize > 8:
        array = array.astype(np.float64)
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    if array.flags.writeable:  # `catch_warnings` is not thread-safe, and resets the warnings that were shown once
        return torch.from_numpy(array)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def as_indices(name: str, value: Any, validate: bool = True) -> Tensor:
    """Return integers, or whole numbers in float32 or float64, as int64."""
    tensor = as_tensor(name, value)
    if tensor.dtype == torch.bool or (tensor.is_floating_point() and tensor.itemsize < 4):
        raise TypeError(
            f"`{name}` must hold integers, but has dtype {tensor.dtype}, which cannot represent them all. "
            "Keep indices in an integer dtype, which a cast to half precision does not change."
        )
    indices = tensor.long()
    if validate and tensor.is_floating_point():
        is_invalid = (indices != tensor) | tensor.isinf()
        if bool(is_invalid.any()):
            raise ValueError(f"`{name}` must hold whole numbers, but holds {tensor[is_invalid][0].item()}.")
    return indices


def check_finite(name: str, tensor: Tensor) -> None:
    """Raise if `tensor` holds NaN or inf. Waits for the device."""
    values = tensor.values() if csr.is_csr(tensor) else tensor
    # A sum is the cheapest pass over all values. It can overflow, so a second pass confirms.
    if not values.is_floating_point() or math.isfinite(values.sum().item()):
        return
    positions = (~values.isfinite()).nonzero()
    if not len(positions):
        return
    position = positions[0].tolist()
    if csr.is_csr(tensor):
        row = csr.compute_entry_rows(tensor)[position[0]].item()
        raise ValueError(f"`{name}` must be finite, but holds NaN or inf in row {row}.")
    raise ValueError(f"`{name}` must be finite, but holds {tensor[tuple(position)].item()} at {position}.")


def _to_python_scalar(value: Any) -> Any:
    """Convert a NumPy scalar or a 0-d array, and return any other value unchanged."""
    return value.item() if isinstance(value, np.generic | np.ndarray | Tensor) and not value.ndim else value


def get_choices(choices: Any) -> tuple[Any, ...]:
    """Return the values of a `Literal`, of a union of them, of a `type` alias of either, or of a collection."""
    if isinstance(choices, TypeAliasType):
        return get_choices(choices.__value__)
    if choices is NoneType:
        return (None,)
    if get_origin(choices) in (Union, UnionType):
        return tuple(value for alternative in get_args(choices) for value in get_choices(alternative))
    return get_args(choices) or tuple(choices)


def check_choice(name: str, value: Any, choices: Any) -> None:
    """Raise unless the option `name` is one of `choices`, which is anything that `get_choices` accepts."""
    choices = get_choices(choices)
    if not any(isinstance(_to_python_scalar(value), type(choice)) and value == choice for choice in choices):
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, but got {value!r}.")


def check_option_unset(name: str, value: object, default: object, requirement: str) -> None:
    """Raise unless an option that has no effect without `requirement` has its default value."""
    if value != default:
        raise ValueError(f"`{name}` is {value!r}, but it has no effect without {requirement}. Remove it, or pass both.")


def validate_integer(name: str, value: Any, minimum: int = 1) -> int:
    """Return the option `name` as an `int` of at least `minimum`, or raise."""
    value = _to_python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"`{name}` must be an integer, but got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but got {value}.")
    return int(value)


def validate_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf, open: bool = False) -> float:
    """Return the option `name` as a finite `float` between `low` and `high`, exclusive if `open`, or raise."""
    value = _to_python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a number, but got {value!r}.")
    number = float(value)
    is_in_range = low < number < high if open else low <= number <= high
    if not (math.isfinite(number) and is_in_range):
        interval = f"({low}, {high})" if open else f"[{low}, {high}]"
        raise ValueError(f"`{name}` must be a finite number in {interval}, but got {value}.")
    return number


def validate_weights(weights: Mapping[str, float] | None, defaults: Mapping[str, float]) -> dict[str, float]:
    """Return a weight for each key of `defaults`, scaled to sum to 1. A missing key has weight 0."""
    weights = defaults if weights is None else weights
    if not isinstance(weights, Mapping):
        raise TypeError(f"`weights` must be a dict with keys among {list(defaults)}, but got {weights!r}.")
    for key in weights:
        if key not in defaults:
            raise ValueError(f"`weights` has the unknown key {key!r}; expected keys among {list(defaults)}.")
    values = {key: validate_number(f"weights[{key!r}]", weights.get(key, 0), low=0) for key in defaults}
    total = sum(values.values())
    if not total:
        raise ValueError(f"`weights` must hold a positive weight, but got {dict(weights)}.")
    return {key: value / total for key, value in values.items()}


def get_work_device(device: torch.device) -> torch.device:
    """Return the device that computes in float64 for data on `device`. MPS has no float64."""
    return CPU if device.type == "mps" else device


def find_device(*values: Any) -> torch.device:
    """Return the device of the first input that is on an accelerator, or else the CPU."""
    for value in values:
        if isinstance(value, Mapping):
            device: Any = find_device(*value.values())
        elif isinstance(value, list | tuple):  # a long list may be a nested list of numbers, so only its first is read
            device = find_device(*(value if len(value) <= 2 else value[:1]))
        else:
            device = getattr(value, "device", None)
        if isinstance(device, torch.device) and device.type != "cpu":
            return device
    return CPU
