"""Assertions, and a communicator whose ranks are threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

import torch_corrmetrics as tcm
from torch_corrmetrics._distributed.communicator import Communicator
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._metric.base import GatheredState

approx = partial(pytest.approx, abs=1e-11, rel=1e-9)


def to_numpy(result):
    if isinstance(result, dict):
        return {key: value.item() for key, value in result.items()}
    return result.cpu().numpy()


def assert_undefined(cause, function, *inputs, **options):
    with pytest.warns(tcm.UndefinedMetricWarning, match=cause):
        result = function(*inputs, **options)
    values = result.values() if isinstance(result, dict) else [result]
    assert all(value.isnan().all() for value in values)


def record_calls(monkeypatch, owner, name, describe_call):
    """Patch the function `name` of `owner`. Return a list that receives `describe_call(*args)` for each call."""
    function = getattr(owner, name)
    calls = []

    def record_call(*args):
        calls.append(describe_call(*args))
        return function(*args)

    monkeypatch.setattr(owner, name, record_call)
    return calls


class ThreadCommunicator(Communicator):
    def __init__(self, rank, payloads, barrier):
        self.rank = rank
        self.world_size = len(payloads)
        self._payloads = payloads
        self._barrier = barrier

    def gather_bytes(self, payload):
        self._payloads[self.rank] = payload.clone()
        self._barrier.wait()
        gathered = torch.cat(self._payloads)
        byte_counts = [len(part) for part in self._payloads]
        self._barrier.wait()
        return gathered, byte_counts

    def sum(self, tensor):
        return self.concatenate(tensor[None]).sum(0)


def score_on_threads(metric, columns, world_size):
    """Return each rank's score of the gathered `columns`."""
    payloads = [None] * world_size
    barrier = threading.Barrier(world_size, timeout=60)

    def score_on_rank(rank):
        context = ExecutionContext(communicator=ThreadCommunicator(rank, payloads, barrier))
        return metric._compute_score(GatheredState(columns, torch.device("cpu"), context))

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(score_on_rank, range(world_size)))
