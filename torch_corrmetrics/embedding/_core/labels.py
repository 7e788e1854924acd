"""Labels: encoding them as numbers, validating them, and summing over the neighbours that share one."""

import datetime
import hashlib
from collections.abc import Hashable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._metric.inputs import check_finite
from torch_corrmetrics._metric.results import TooFewSamplesError, UndefinedScoreError

# The inputs that hold one value per sample.
LABEL_INPUTS = ("labels", "batch_labels", "is_reference")


def encode_labels(name: str, labels: Any) -> Any:
    """Replace each non-numeric label by a number that is the same in every batch and process.

    Numbers keep their values, so that they agree with a batch that happens to hold only numbers.
    """
    is_list = isinstance(labels, list | tuple) and len(labels) > 0
    if labels is None or isinstance(labels, Tensor) or (is_list and isinstance(labels[0], Tensor)):
        return labels
    if is_list and any(issubclass(label_type, tuple) for label_type in set(map(type, labels))):
        array = np.fromiter(labels, dtype=object)  # a tuple is one label, not a row of a matrix
    else:
        array = np.asarray(labels)
    if array.dtype.kind in "biufc":
        return labels
    if is_list and array.dtype.kind in "SU":
        array = np.array(labels, dtype=object)  # NumPy has converted numbers and NaN to text
    values = list(array.ravel()) if array.dtype.kind in "mM" else array.ravel().tolist()
    try:
        distinct_labels = dict.fromkeys(values)
    except TypeError as error:
        raise TypeError(f"`{name}` must hold one hashable value per sample, but got an {error}.") from None
    if np.ma.is_masked(labels) or any(map(_is_missing, distinct_labels)):
        raise ValueError(f"`{name}` has missing values. Drop those samples, or give them a class of their own.")
    for label in distinct_labels:
        if _is_number(label) and str(label) in distinct_labels:
            raise ValueError(f"`{name}` holds {label} both as a number and as text. Convert all labels to text.")
    codes = {label: _encode_label(label) for label in distinct_labels}
    _check_codes_differ(name, codes)
    return np.array([codes[value] for value in values]).reshape(array.shape)


def _is_number(label: Hashable) -> bool:
    return isinstance(label, Real | Decimal | np.bool_) and not isinstance(label, np.timedelta64)


def _is_missing(label: Hashable) -> bool:
    """Whether the label is None, or is NaN, NaT or pandas' NA, which do not equal themselves."""
    equals_itself = label == label
    return label is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def _encode_label(label: Any) -> Any:
    if _is_number(label):
        return float(label) if label % 1 else int(label)
    text = label if isinstance(label, bytes) else _format_label(label).encode()
    return int(hashlib.blake2b(text, digest_size=6).hexdigest(), 16)


def _format_label(label: Any) -> str:
    """Return text that is the same for equal labels of any type. Python's `hash` differs between processes."""
    if _is_number(label):
        return str(int(label) if label % 1 == 0 else float(label))
    if isinstance(label, tuple):
        return str([_format_label(item) for item in label])
    if isinstance(label, frozenset):
        return str(sorted(map(_format_label, label)))
    if all(hasattr(label, field) for field in ("left", "right", "closed")):  # a pandas interval
        return _format_label((label.left, label.right, label.closed))
    if isinstance(label, datetime.datetime) and label.tzinfo is not None:
        label = label.astimezone(datetime.UTC).replace(tzinfo=None)
    label = getattr(label, "asm8", label)  # the NumPy form of a pandas timestamp or duration keeps its nanoseconds
    if isinstance(label, datetime.date | np.datetime64):
        return str(np.datetime_as_string(np.datetime64(label), unit="auto"))
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return f"{np.timedelta64(label) / np.timedelta64(1, 's')} s"
    label_type: Any = type(label)
    prints_address = label_type.__str__ is object.__str__ and label_type.__repr__ is object.__repr__
    if prints_address and label_type.__eq__ is not object.__eq__:
        return repr(label.__getstate__())
    return str(label)


def _check_codes_differ(name: str, codes: dict[Any, Any]) -> None:
    label_of_code: dict[Any, Any] = {}
    for label, code in codes.items():
        first_label = label_of_code.setdefault(code, label)
        if first_label is not label and bytes not in (type(first_label), type(label)):
            raise ValueError(
                f"`{name}` holds {first_label!r} and {label!r}, which differ but have the same text. "
                "Convert the labels to distinct strings or integers."
            )


def validate_labels(name: str, labels: Tensor, should_check_values: bool) -> Tensor:
    """Return one of the `LABEL_INPUTS` with shape `[n]`. `is_reference` is returned as booleans."""
    if labels.ndim == 0 or labels.shape[1:].numel() != 1:
        raise ValueError(f"`{name}` must have shape [n], one value per sample, but has {list(labels.shape)}.")
    labels = labels.reshape(len(labels))
    if should_check_values:
        check_finite(name, labels)
    if name != "is_reference" or labels.dtype == torch.bool:
        return labels
    if should_check_values and len(invalid_flags := labels[labels != labels.bool()]):
        raise ValueError(
            f"`is_reference` must hold True or False for each sample, but holds {invalid_flags[0].item()}."
        )
    return labels.bool()


def number_classes(name: str, labels: Tensor) -> Tensor:
    """Return the `[n]` labels as class numbers from 0."""
    values, classes = labels.unique(return_inverse=True)
    if not values.is_floating_point():
        return classes
    if not values.isfinite().all():  # possible only with validate_args=False
        raise UndefinedScoreError(f"`{name}` holds NaN or inf")
    # Fractions such as doses can name classes, but then each value recurs.
    if len(values) ** 2 > 4 * len(labels) and values.frac().any():
        raise TooFewSamplesError(
            f"`{name}` must name classes, but holds {len(values):,} different fractions for {len(labels):,} samples, "
            "like the target of a regression. Bin the values, or number the classes with integers"
        )
    return classes


def sum_by_class(classes: Tensor, weights: Tensor, class_count: int) -> Tensor:
    """Return, for each entry of `[m, k]` classes, the sum of the `[m, k]` weights of that class in its row."""
    block_size = get_scratch_bytes(classes.device) // (32 * class_count)
    totals = weights.new_zeros(min(max(block_size, 1), len(classes)), class_count)
    result = torch.empty_like(weights)
    for rows in split_range(slice(0, len(classes)), block_size):
        result[rows] = totals.scatter_add_(1, classes[rows], weights[rows]).gather(1, classes[rows])
        if rows.stop < len(classes):
            totals.scatter_(1, classes[rows], 0)  # `zero_` would take O(class_count) time per row
    return result
