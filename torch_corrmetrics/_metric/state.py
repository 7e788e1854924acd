"""Saves a metric's stored rows as plain tensors, and loads them. `state_dict` and pickles share this format."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._engine.hashing import hash_rows
from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._metric import migrations, table
from torch_corrmetrics._metric.inputs import CPU
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics._metric.update_log import UpdateLog

if TYPE_CHECKING:
    from torch_corrmetrics._metric.base import TableMetric

STATE_FORMAT = 3  # `migrations` describes the earlier formats
METADATA_KEYS = ("state_format", "state_origins", "state_update_log")


class CheckpointShard(NamedTuple):
    """The origin of rows that were loaded from a `state_dict`, which holds the rows of one rank."""

    rank: int
    world_size: int
    row_count: int
    digest: int  # of the first rows, to tell one process's state from another's


def save_state(metric: "TableMetric", origins: Sequence[CheckpointShard]) -> dict[str, Any]:
    """Return each column as a list of tensors that may share the metric's memory, and the `METADATA_KEYS`.

    The metadata are plain values. `torch.multiprocessing` cannot send a temporary tensor to a process that it spawns.
    """
    state: dict[str, Any] = {
        # torch cannot deep-copy a CSR tensor.
        name: [part.to_sparse_coo() if csr.is_csr(part) else part for part in parts]
        for name, parts in metric.metric_state.items()
    }
    state["state_format"] = STATE_FORMAT
    state["state_origins"] = [list(origin) for origin in origins]
    if metric._update_log.seen_count:
        state["state_update_log"] = list(json.dumps(asdict(metric._update_log)).encode())
    return state


def create_state_dict(metric: "TableMetric") -> dict[str, Any]:
    """Return `save_state` with copies of the columns, and with the metadata as tensors."""
    return {
        name: torch.tensor(value, device=CPU) if name in METADATA_KEYS else [part.clone() for part in value]
        for name, value in save_state(metric, _get_checkpoint_origins(metric)).items()
    }


def load_state(metric: "TableMetric", state: Mapping[str, Any]) -> None:
    """Replace the metric's rows with a copy of those in `state`, if that has any column."""
    version = int(state.get("state_format", STATE_FORMAT))
    if version > STATE_FORMAT:
        raise ValueError(f"This state has format {version}, newer than {STATE_FORMAT}. Upgrade torch-corrmetrics.")
    if not any(name in state for name in metric._columns):
        return
    migrations.check_state_is_compatible(metric, state, version)
    batches = parse_batches(metric, state)
    update_log = UpdateLog()
    if "state_update_log" in state:
        update_log = UpdateLog(**json.loads(bytes(_get_metadata(state, "state_update_log"))))
    elif batches and metric._get_row_limit(batches[0]) is not None:
        for batch in batches:
            update_log.record_update(table.count_rows(batch), metric._get_samples(batch))
        update_log.is_resumable = migrations.is_subset_resumable(metric, state, version)
    metric._replace_batches([table.copy(batch) for batch in batches])
    metric._update_log = update_log
    metric._origins = [CheckpointShard(*origin) for origin in _get_metadata(state, "state_origins")]
    metric._update_count = int(bool(batches))


def parse_batches(metric: "TableMetric", state: Mapping[str, Any]) -> list[Table]:
    """Return the rows of another metric's `state`, split into the batches in which it stores them."""
    rows = metric._parse_state(state)
    for name in rows:
        if parts := _get_parts(state, name):
            return table.split(rows, [len(part) for part in parts])
    return []


def parse_columns(state: Mapping[str, Any], names: Sequence[str], device: torch.device) -> Table:
    """Concatenate the columns `names` of `state` on `device`. Each is a tensor or a list of tensors, or is absent."""
    rows = {}
    for name in names:
        if parts := _get_parts(state, name):
            parts = [csr.from_tensor(part) if part.is_sparse else part for part in parts]
            rows[name] = table.concatenate(parts).to(device)
    row_counts = {name: len(column) for name, column in rows.items()}
    if len(set(row_counts.values())) > 1:
        raise ValueError(f"The state's columns differ in length: {row_counts}.")
    return rows


def _get_checkpoint_origins(metric: "TableMetric") -> list[CheckpointShard]:
    """Return the origins to record in a `state_dict`: this rank's, and those of the partial states it has loaded."""
    rank, world_size = (0, 1) if metric._is_synced else metric._get_rank_and_world_size()
    first_rows = list(table.take(metric._get_first_batch(), slice(16)).values())
    digest = int(hash_rows(first_rows[0]).sum()) if first_rows else 0
    row_count = max(sum(map(len, parts)) for parts in metric.metric_state.values())
    # Saving one rank's part again, on fewer ranks, does not make it complete.
    partial_origins = [
        origin
        for origin in metric._origins
        if not metric._is_synced and origin.world_size > 1 and (origin.rank, origin.world_size) != (rank, world_size)
    ]
    return [CheckpointShard(rank, world_size, row_count, digest), *partial_origins]


def check_origins_complete(origins: Sequence[CheckpointShard], has_index: bool) -> None:
    """Raise unless the states that all ranks have loaded hold each saved row exactly once.

    Lightning saves rank 0's `state_dict` and loads it on every rank.
    """
    for world_size in sorted({origin.world_size for origin in origins if origin.row_count} - {1}):
        ranks = sorted(origin.rank for origin in origins if origin.world_size == world_size)
        if ranks != list(range(world_size)):
            raise ValueError(
                f"This metric's rows were saved in {world_size} parts, one for each rank, but the parts that were "
                f"loaded are those of the ranks {ranks}. Call reset() after loading, or save each rank's own state, "
                "or save within `sync_context()`."
            )
    complete_origins = [origin for origin in origins if origin.world_size == 1 and origin.row_count]
    if len(set(complete_origins)) < len(complete_origins) and not has_index:
        raise ValueError(
            "One saved state was loaded more than once, so its rows would count more than once. "
            "Call reset() after loading, or load it on one rank only, or pass `index` to every update."
        )


def _get_parts(state: Mapping[str, Any], name: str) -> list[Tensor]:
    parts = state.get(name, [])
    return [parts] if isinstance(parts, Tensor) else list(parts)


def _get_metadata(state: Mapping[str, Any], name: str) -> list[Any]:
    value = state.get(name, [])
    return value.tolist() if isinstance(value, Tensor) else value
