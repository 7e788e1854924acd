"""Checks that make a score undefined if the labels would give every embedding the same value."""

from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.samples import Samples


def require_two_classes(samples: Samples) -> None:
    """Raise `UndefinedScoreError` if all `labels` are equal."""
    if samples.n_classes < 2:
        raise UndefinedScoreError("all `labels` are equal, and the score needs at least 2 classes")


def require_shared_class(samples: Samples) -> None:
    """Raise `UndefinedScoreError` if all `labels` are distinct."""
    if samples.n_classes == samples.n:
        raise UndefinedScoreError("no two `labels` are equal, and the score needs a class with at least 2 samples")


def require_separable_classes(samples: Samples) -> None:
    """Raise `UndefinedScoreError` unless there are two classes, one of which has two samples."""
    samples.require(3, "a comparison of classes")
    require_two_classes(samples)
    require_shared_class(samples)
    if samples.is_reference is not None and len(samples.classes[samples.is_reference].unique()) == 1:
        raise UndefinedScoreError("all `labels` of the references are equal, and the score needs at least 2 classes")


def require_two_batches(samples: Samples) -> None:
    """Raise `UndefinedScoreError` if all `batch_labels` are equal, or all are distinct."""
    samples.require(3, "a comparison of batches")
    if samples.n_batches < 2:
        raise UndefinedScoreError("all `batch_labels` are equal, and the score needs at least 2 batches")
    if samples.n_batches == samples.n:
        raise UndefinedScoreError(
            "no two `batch_labels` are equal, and the score needs a batch with at least 2 samples"
        )
