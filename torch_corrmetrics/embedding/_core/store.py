"""Validating and storing batches of samples, for the embedding metrics and their evaluator."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

import torch

from torch_corrmetrics._metric import table
from torch_corrmetrics._metric.base import GatheredState, TableMetric
from torch_corrmetrics._metric.inputs import check_choice, validate_integer
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics.embedding._core import subsets
from torch_corrmetrics.embedding._core.checks import validate_points
from torch_corrmetrics.embedding._core.dataset import Settings
from torch_corrmetrics.embedding._core.labels import LABEL_INPUTS, encode_labels, validate_labels
from torch_corrmetrics.embedding._core.options import DistanceOrMatrix

INPUTS = ("x_high", "x_low", *LABEL_INPUTS)


class SampleStore(TableMetric):
    """A metric whose state has one row per sample. `EmbeddingMetric` documents the options.

    The state has three columns besides the inputs:

    - `position`: with a precomputed matrix, the sample's column in it.
    - `priority`: with `max_samples`, the hashes that select the subset (see `subsets`).
    - `arrival`: with `max_samples` and no ids, the sample's number in the epoch, assuming that the ranks receive the
      samples round-robin.
    """

    higher_is_better: bool | None = None
    _identifying_columns = INPUTS
    _sample_columns = ("x_high", "x_low")

    def __init__(
        self,
        *,
        metric: DistanceOrMatrix = "euclidean",
        metric_low: DistanceOrMatrix = "euclidean",
        max_samples: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__((*INPUTS, "priority", "arrival", "position"), **kwargs)
        for name, value in (("metric", metric), ("metric_low", metric_low)):
            if value == "precomputed" and not self._is_function:
                raise ValueError(f"`{name}='precomputed'` cannot be fed in batches. Use the function, not the class.")
            check_choice(name, value, DistanceOrMatrix)
        self.metric = metric
        self.metric_low = metric_low
        self.max_samples = None if max_samples is None else validate_integer("max_samples", max_samples)

    def standard_error(self) -> Any:
        """The error that `n_queries` adds to `compute()`, in the same form; 0 without it. Every rank must call it."""
        return self._compute_synchronized(lambda rows: self._compute_or_nan(rows, self._compute_sampling_error))

    @abstractmethod
    def _compute_sampling_error(self, rows: GatheredState) -> Any:
        """Return the standard error of `_compute_score(rows)`."""

    @abstractmethod
    def _get_active_settings(self, input_names: Collection[str]) -> list[Settings]:
        """Return the settings of each metric that scores a batch with these inputs."""

    def _convert_batch(self, inputs: Mapping[str, Any]) -> Table:
        """Every input other than `x_high` and the `LABEL_INPUTS` is an embedding."""
        active_settings = self._get_active_settings(inputs)
        high_metrics = {settings.metric for settings in active_settings}
        low_metrics = {settings.metric_low for settings in active_settings}
        batch = {}
        for name, value in inputs.items():
            if name in LABEL_INPUTS:
                encoded = value if name == "is_reference" else encode_labels(name, value)
                batch[name] = validate_labels(name, self._convert_tensor(name, encoded), self.validate_args)
                continue
            tensor = self._convert_tensor(name, value)
            for metric in high_metrics if name == "x_high" else low_metrics:
                batch[name] = validate_points(name, tensor, metric, self.validate_args, keep_sparse=name == "x_high")
        if len({len(column) for column in batch.values()}) > 1:
            row_counts = " and ".join(f"{len(column)} in `{name}`" for name, column in batch.items())
            raise ValueError(f"Every input must have one row per sample, but there are {row_counts}.")
        if "precomputed" in high_metrics | low_metrics:
            batch["position"] = torch.arange(table.count_rows(batch), device=self._work_device)
        return batch

    # With `max_samples`, only the rows that can belong to the subset are stored.

    def _get_row_limit(self, columns: Collection[str]) -> int | None:
        """Return the largest `max_samples`, whose subset contains the smaller ones. None if every row is needed."""
        sizes = [settings.max_samples for settings in self._get_active_settings(columns)]
        return None if None in sizes else max(filter(None, sizes))

    def _append(self, batch: Table) -> None:
        is_merged_state = "priority" in batch
        if not is_merged_state and self._get_row_limit(batch) is not None:
            batch = self._add_priorities(batch, self._count_arrivals())
        super()._append(batch)

    def _parse_state(self, state: Mapping[str, Any]) -> Table:
        rows = super()._parse_state({**state, "priority": []})  # the state may come from other options
        if rows and self._get_row_limit(rows) is not None:
            return self._add_priorities(rows, 0)
        return {name: column for name, column in rows.items() if name != "arrival"}

    def _add_priorities(self, rows: Table, earlier_row_count: int) -> Table:
        if "arrival" not in rows and subsets.get_ids(rows) is None:
            rank, world_size = self._get_rank_and_world_size()
            local_numbers = earlier_row_count + torch.arange(table.count_rows(rows), device=self._work_device)
            rows = rows | {"arrival": local_numbers * world_size + rank}
        return rows | {"priority": subsets.compute_priorities(rows, uses_x_high="x_high" in rows)}

    def _store(self, batch: Table) -> None:
        subset_size = self._get_row_limit(batch) if "priority" in batch else None
        if subset_size is None:
            super()._store(batch)
            return
        _, world_size = self._get_rank_and_world_size()
        update_sizes = self._update_log.update_sizes or [table.count_rows(batch)]
        first_update_size = update_sizes[0] if world_size > 1 else None
        for name, chunks in subsets.evict_rows(self.metric_state, batch, subset_size, first_update_size).items():
            setattr(self, name, chunks)

    def _count_arrivals(self) -> int:
        """Return the number of rows that this process has received, or 0 if the state has no `arrival` column."""
        chunks = self.metric_state["arrival"]
        if not chunks:
            return 0
        _, world_size = self._get_rank_and_world_size()
        return int(torch.cat(chunks).max()) // world_size + 1
