"""Splitting a recording into train and test rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._metric.inputs import check_choice, check_option_unset, validate_integer, validate_number
from torch_corrmetrics._metric.results import TooFewSamplesError, UndefinedScoreError
from torch_corrmetrics.reconstruction._core.options import SplitKind
from torch_corrmetrics.reconstruction._core.recording import Recording

DEFAULT_RANDOM_STATE = 42
SPLIT_KEYS: dict[str, bool | None] = {"train_error": False, "test_error": False, "generalization_gap": False}


class SortedTargetError(UndefinedScoreError):
    """The rows are sorted by the target, and `split` is not set."""


class Fold(NamedTuple):
    """A copy of a recording with the train rows first, and the slices of its train and test rows."""

    recording: Recording
    train: slice
    test: slice


class Split:
    """Which rows of a recording are held out.

    Args:
        train_fraction: the share of the rows in each train set.
        random_state: the seed of a random split.
        kind: the `split` option. None is `"blocked_folds"` with a check that the rows are not sorted.
    """

    def __init__(self, train_fraction: float, random_state: int, kind: SplitKind | None) -> None:
        if kind is not None:
            check_choice("split", kind, SplitKind)
        self.kind = kind
        self.train_fraction = validate_number("train_fraction", train_fraction, 0, 1, open=True)
        # None is refused, because an unseeded split would differ between ranks.
        self.random_state = validate_integer("random_state", random_state, minimum=0)
        if self.random_state >= 2**32:
            raise ValueError(f"`random_state` must be below 2**32, but got {random_state}.")
        if kind != "random":
            check_option_unset("random_state", self.random_state, DEFAULT_RANDOM_STATE, 'split="random"')

    def iterate_folds(self, recording: Recording, shuffle_train: bool = False) -> Iterator[Fold]:
        """Yield each fold. With `shuffle_train`, the train rows are in a pseudo-random order under every split."""
        row_count = len(recording.target)
        test_ranges = self._get_test_ranges(row_count)
        if self.kind is None:
            _check_unsorted(recording)
        rng = np.random.RandomState(self.random_state)
        rows = rng.permutation(row_count) if self.kind == "random" else np.arange(row_count)
        for start, stop in test_ranges:
            train_rows = np.concatenate([rows[:start], rows[stop:]])
            if shuffle_train and self.kind != "random":
                rng.shuffle(train_rows)
            order = torch.from_numpy(np.concatenate([train_rows, rows[start:stop]])).to(recording.target.device)
            embedding = recording.embedding.index_select(0, order)
            target = recording.target.index_select(0, order)
            reordered = replace(recording, embedding=embedding, target=target)
            yield Fold(reordered, train=slice(0, len(train_rows)), test=slice(len(train_rows), row_count))

    def _get_test_ranges(self, row_count: int) -> list[tuple[int, int]]:
        """Return the start and stop of each fold's test rows. Under a random split, they index the permuted rows."""
        train_count = math.floor(row_count * self.train_fraction + 1e-9)
        if self.kind == "random":
            test_ranges = [(0, row_count - train_count)]
        elif self.kind == "block":
            test_ranges = [(train_count, row_count)]
        else:
            fold_count = min(max(2, round(1 / (1 - self.train_fraction))), row_count)
            fold_size, larger_fold_count = divmod(row_count, fold_count)
            bounds = [fold * fold_size + min(fold, larger_fold_count) for fold in range(fold_count + 1)]
            test_ranges = list(pairwise(bounds))
            train_count = row_count - bounds[1]
        if not 2 <= train_count < row_count:
            raise TooFewSamplesError(
                f"train_fraction={self.train_fraction} splits {row_count} samples into {train_count} to train on and "
                f"{row_count - train_count} to test on, but at least 2 and 1 are needed"
            )
        return test_ranges


def summarize_errors(train_means: Sequence[float], test_errors: Tensor) -> dict[str, float]:
    """Return the `SPLIT_KEYS`, from each fold's mean train error and the errors of all test rows."""
    train_error = fmean(train_means)
    test_error = test_errors.mean().item()
    return {"train_error": train_error, "test_error": test_error, "generalization_gap": test_error - train_error}


def _check_unsorted(recording: Recording) -> None:
    """Raise if an axis of the target is monotone. Each fold would then test on values that it was not trained on."""
    steps = recording.target.diff(dim=0)
    if recording.manifold == "circular":
        # Wherever they wrap, sorted angles travel at most one turn in one direction.
        max_travel = math.tau * (1 + 1e-6)
        is_increasing = (steps % math.tau).sum(0) <= max_travel
        is_decreasing = (-steps % math.tau).sum(0) <= max_travel
    else:
        is_increasing = (steps >= 0).all(0)
        is_decreasing = (steps <= 0).all(0)
    if ((is_increasing | is_decreasing) & steps.any(0)).any():
        raise SortedTargetError(
            "`target` is monotone in the row order, so contiguous folds would test on values that they never trained "
            'on. Pass split="random" if the rows are independent samples, or split="blocked_folds" to accept that'
        )
