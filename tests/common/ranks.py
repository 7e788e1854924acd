"""Runs a function on several real processes, and simulates how data loaders assign rows to them."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=90)

# The fork server imports these once, which saves several seconds for every rank.
multiprocessing.set_forkserver_preload(["pytest", "torch_corrmetrics.functional"])


def run_ranks(function, world_size, backend="gloo", timeout=240):
    """Return the result of `function(rank, world_size)` on each rank. A rank that hangs or raises fails the test."""
    context = multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as directory:
        arguments = (function, world_size, backend, Path(directory), dict(os.environ))
        processes = [context.Process(target=_run_rank, args=(rank, *arguments)) for rank in range(world_size)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(timeout)
                assert process.exitcode == 0, f"a rank exited with {process.exitcode}; None means that it hung"
        finally:
            for process in processes:
                process.kill()
        outputs = [pickle.loads(Path(directory, str(rank)).read_bytes()) for rank in range(world_size)]
    failures = [failure for _, failure in outputs if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in outputs]


def _run_rank(rank, function, world_size, backend, directory, environment):
    os.environ.clear()  # the fork server has the environment of the first test that used it
    os.environ.update(environment)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(backend, (directory / "store").as_uri(), COLLECTIVE_TIMEOUT, world_size, rank)
    try:
        output = (function(rank, world_size), None)
    except BaseException:
        output = (None, f"rank {rank}: {traceback.format_exc()}")
    (directory / str(rank)).write_bytes(pickle.dumps(output))
    dist.destroy_process_group()


def call_or_return_error(function, *args, **kwargs):
    """Return the result of the call, or the exception that it raises."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return error


def shard_by_rows(row_count, shard_count, batch_size, shuffle=False):
    """Return each shard's batches of row indices under `DistributedSampler`."""
    shards = [list(DistributedSampler(range(row_count), shard_count, rank, shuffle)) for rank in range(shard_count)]
    return [[ids[start : start + batch_size] for start in range(0, len(ids), batch_size)] for ids in shards]


def shard_by_batches(row_count, shard_count, batch_size):
    """Return each shard's batches of row indices under Accelerate, which fills the last ones from the first rows."""
    step_size = shard_count * batch_size
    padded_count = -(-row_count // step_size) * step_size
    return (torch.arange(padded_count) % row_count).view(-1, shard_count, batch_size).transpose(0, 1).tolist()


def get_arrival_order(shards, by_rows):
    """Return the row indices without padding, shard by shard: the order of per-row results without `index`."""
    rows = [
        ((position, shard) if by_rows else (step, shard, position), shard, position, row)
        for shard, batches in enumerate(shards)
        for position, (step, row) in enumerate((step, row) for step, batch in enumerate(batches) for row in batch)
    ]
    row_count = len({row for *_, row in rows})
    return [row for _, _, _, row in sorted(sorted(rows)[:row_count], key=lambda entry: entry[1:3])]
