"""Combines the tables of all ranks into one that holds each sample once."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from torch_corrmetrics._distributed import padding, replicas
from torch_corrmetrics._distributed.communicator import Communicator
from torch_corrmetrics._distributed.row_comparison import Shard, flatten_columns, match_rows
from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._metric import table
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics._metric.update_log import DISTINCT_ROW_COUNT, UpdateLog

if TYPE_CHECKING:
    from torch_corrmetrics._metric.base import TableMetric


def gather_rows(
    metric: "TableMetric", local_rows: Table, communicator: Communicator, update_log: UpdateLog | None = None
) -> tuple[Table, int]:
    """Return the rows of all ranks without replicas and padding, and the number of distinct shards they come from.

    The rows are in `index` order, or without `index` rank by rank. `update_log` defaults to a single update.
    """
    row_count = table.count_rows(local_rows)
    local_rows = local_rows if row_count else {}
    update_log = update_log or UpdateLog([row_count], row_count)
    if communicator.world_size == 1:
        if update_log.restart_stop is not None:
            raise _create_restart_error(metric, local_rows, "")
        return _deduplicate_by_index(local_rows, {0: row_count}), 1

    has_whole_updates = sum(update_log.update_sizes) <= row_count  # not in a subset that a single process saved
    reports = communicator.gather_json(
        {
            "row_count": row_count,
            "layout": table.get_layout(local_rows),
            "dtypes": {name: str(column.dtype).removeprefix("torch.") for name, column in local_rows.items()},
            "sparse_columns": [name for name, column in local_rows.items() if csr.is_csr(column)],
            "update_sizes": update_log.update_sizes if has_whole_updates else [row_count],
            "seen_count": update_log.seen_count,
            "restart_stop": update_log.restart_stop,
        }
    )
    starts = list(accumulate((report["row_count"] for report in reports), initial=0))
    shards = [
        Shard(rank, range(starts[rank], starts[rank + 1]), report["update_sizes"], report["seen_count"])
        for rank, report in enumerate(reports)
        if report["row_count"]
    ]
    if not shards:
        return {}, 1
    columns = _gather_columns(metric, local_rows, communicator, {shard.rank: reports[shard.rank] for shard in shards})
    restart_stops = [report["restart_stop"] for report in reports]
    return remove_duplicates(metric, columns, shards, restart_stops)


def remove_duplicates(
    metric: "TableMetric", columns: Table, shards: Sequence[Shard], restart_stops: Sequence[int | None]
) -> tuple[Table, int]:
    """Drop replicas and padding from the gathered `columns`. Raise on repeats that neither explains.

    Returns:
        The remaining rows, and the number of shards that hold any of them.
    """
    names = ["index"] if "index" in columns else [name for name in metric._identifying_columns if name in columns]
    identifying = flatten_columns(columns[name] for name in names)
    sample_column = metric._get_sample_column(columns)
    distinct_shards = list(shards)
    padding_rows = torch.empty(0, dtype=torch.int64)
    is_ambiguous = False
    if identifying and len(shards) > 1:
        distinct_shards = replicas.drop_replicas(identifying, shards)
        padding_rows, is_ambiguous = padding.find_padding(identifying, distinct_shards, sample_column is not None)

    # Padding is always at the end of a shard.
    kept_counts = {
        shard.rank: len(shard.rows) - int(((padding_rows >= shard.rows.start) & (padding_rows < shard.rows.stop)).sum())
        for shard in distinct_shards
    }
    for shard in distinct_shards:
        restart_stop = restart_stops[shard.rank]
        padding_count = len(shard.rows) - kept_counts[shard.rank]
        if restart_stop is not None and restart_stop <= shard.seen_count - padding_count:
            raise _create_restart_error(metric, columns, f" on rank {shard.rank}")

    kept_columns = columns
    if sum(kept_counts.values()) < table.count_rows(columns):
        kept_rows = torch.cat([torch.arange(kept_counts[shard.rank]) + shard.rows.start for shard in distinct_shards])
        kept_columns = table.take(columns, kept_rows.to(next(iter(columns.values())).device))
    if "index" in columns:
        kept_columns = _deduplicate_by_index(kept_columns, kept_counts, names_rank=True)
        if table.count_rows(columns) - len(padding_rows) - table.count_rows(kept_columns) >= len(shards):
            _check_repeated_ids(metric, columns, padding_rows)
    elif identifying and metric._rows_are_samples:
        sample_columns = identifying if sample_column is None else flatten_columns([columns[sample_column]])
        row_limit = metric._get_row_limit(columns)
        for shard, other in replicas.find_shards_with_same_rows(sample_columns, distinct_shards, row_limit):
            if kept_counts[other.rank]:
                raise ValueError(
                    f"Ranks {shard.rank} and {other.rank} hold the same samples, but in another order or with other "
                    "outputs, so each sample would count twice. Shard the dataset with a DistributedSampler, or pass "
                    "each sample's id as `index`, or set sync_on_compute=False."
                )
    if is_ambiguous and "index" not in columns:
        warnings.warn(
            "The last rows of the epoch repeat its first rows, as a sampler's padding does, but the data hold such "
            "repeats elsewhere too, so they count as samples. Pass each sample's id as `index` to identify padding.",
            stacklevel=2,
        )
    return kept_columns, sum(count > 0 for count in kept_counts.values())


def _gather_columns(
    metric: "TableMetric", local_rows: Table, communicator: Communicator, reports: Mapping[int, dict[str, Any]]
) -> Table:
    """Concatenate each column over the ranks. `reports` describes the tables of the ranks that have rows."""
    device = metric._work_device
    row_count = sum(report["row_count"] for report in reports.values())
    layouts = {f"rank {rank}'s data": report["layout"] for rank, report in reports.items()}
    columns = {}
    for name, shape in table.merge_layouts(layouts, metric._optional_columns, metric._describe_column).items():
        dtype = table.get_common_dtype(getattr(torch, report["dtypes"][name]) for report in reports.values())
        column = local_rows[name].to(dtype) if local_rows else torch.empty(0, *shape, dtype=dtype, device=device)
        if any(name in report["sparse_columns"] for report in reports.values()):
            column = column if csr.is_csr(column) else csr.from_tensor(column)
            entry_counts = communicator.concatenate(column.crow_indices().diff().long())
            offsets = torch.nn.functional.pad(entry_counts.cumsum(0), (1, 0))
            column_indices = communicator.concatenate(column.col_indices().long())
            columns[name] = csr.from_parts(offsets, column_indices, communicator.concatenate(column.values()), shape[0])
        else:
            check_fits(row_count * column.shape[1:].numel() * column.itemsize, device, f"Gathering {row_count:,} rows")
            columns[name] = communicator.concatenate(column)
    return columns


def _deduplicate_by_index(columns: Table, row_counts: Mapping[int, int], names_rank: bool = False) -> Table:
    """Sort the rows by `index`, if they have one, and keep each id once. `row_counts` is keyed by rank."""
    if "index" not in columns:
        return columns
    index = columns["index"]
    if bool((index[1:] > index[:-1]).all()):
        return columns
    ids, order = index.sort(stable=True)
    is_repeat = torch.nn.functional.pad(ids[1:] == ids[:-1], (1, 0))
    if bool(is_repeat.any()):
        stops = torch.tensor(list(accumulate(row_counts.values())), device=order.device)
        shard_numbers = torch.bucketize(order, stops, right=True)
        local_repeats = (is_repeat & (shard_numbers == shard_numbers.roll(1))).nonzero()[:, 0]
        if len(local_repeats):
            rank = list(row_counts)[int(shard_numbers[local_repeats[0]])]
            raise ValueError(
                f"`index` holds the id {ids[local_repeats[0]].item()} twice{f' on rank {rank}' if names_rank else ''}, "
                "but must name each sample once. Call reset() between epochs, and give each dataloader its own metric."
            )
    return table.take(columns, order[~is_repeat])


def _check_repeated_ids(metric: "TableMetric", columns: Table, padding_rows: Tensor) -> None:
    """Detect ids that are local to each rank: most rows that share an id then have different values."""
    rows = torch.ones(table.count_rows(columns), dtype=torch.bool).index_fill_(0, padding_rows, False).nonzero()[:, 0]
    ids, order = columns["index"].cpu()[rows].sort(stable=True)
    repeats = (ids[1:] == ids[:-1]).nonzero()[:, 0]
    if metric._rows_are_samples:
        names = [name for name in metric._identifying_columns if name in columns][:1]
    else:
        names = list(columns)
    is_match = torch.ones(len(repeats), dtype=torch.bool)
    for column in flatten_columns(columns[name] for name in names):
        is_match &= match_rows(column, rows[order[repeats]], rows[order[repeats + 1]])
    if 2 * int(is_match.sum()) >= len(repeats):
        return
    compared = f"`{names[0]}`" if metric._rows_are_samples else "scores"
    raise ValueError(
        f"{len(repeats)} rows repeat an `index` of another rank, such as {ids[repeats[~is_match][0]].item()}, but most "
        f"differ in their {compared}. `index` must be the id in the whole dataset, not the position in a rank's shard."
    )


def _create_restart_error(metric: "TableMetric", columns: Table, location: str) -> ValueError:
    return ValueError(
        f"The first {DISTINCT_ROW_COUNT} distinct rows of `{metric._get_sample_column(columns)}`{location} recur from "
        "the start of a later update, so each sample would be its own nearest neighbor. Call reset() between epochs, "
        "and give each dataloader its own metric. If they are different samples, pass their ids as `index`."
    )
