"""Collective operations that never leave a rank waiting for one that has failed."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from enum import IntEnum
from typing import Any, override

import torch
import torch.distributed as dist
from torch import Tensor

from torch_corrmetrics._engine import memory

# The most that one all-gather receives from all ranks together. It bounds the buffers on the transport device, and the
# backend's own staging buffer, which is allocated too late for a failure to be reported to the other ranks.
MAX_CHUNK_BYTES = {"cpu": 2**23, "cuda": 2**26}
_MAX_UNCHECKED_BYTES = 2**16  # so small an allocation is no more likely to fail than that of the status itself


class Communicator:
    """A single process. In subclasses every method is a collective: all ranks call it, in the same order."""

    rank = 0
    world_size = 1

    def propagate_errors(self) -> AbstractContextManager[None]:
        """Return a context in which an exception on one rank is raised on all ranks."""
        return nullcontext()

    def gather_bytes(self, payload: Tensor) -> tuple[Tensor, list[int]]:
        """Return the concatenation of every rank's flat uint8 `payload`, and each rank's byte count."""
        return payload, [len(payload)]

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over the ranks. May overwrite `tensor`."""
        return tensor

    def concatenate(self, rows: Tensor) -> Tensor:
        """Return all ranks' `rows` as one tensor. Their count may differ, their dtype and trailing shape may not."""
        return self._gather_rows(rows)[0]

    def gather(self, rows: Tensor) -> list[Tensor]:
        """Return each rank's part of `concatenate(rows)`."""
        all_rows, byte_counts = self._gather_rows(rows)
        row_bytes = max(rows.shape[1:].numel() * rows.itemsize, 1)
        return list(all_rows.split([byte_count // row_bytes for byte_count in byte_counts]))

    def gather_json(self, message: Any) -> list[Any]:
        """Return every rank's JSON-serializable `message`."""
        payload, byte_counts = self.gather_bytes(_encode_text(json.dumps(message)))
        return [json.loads(_decode_text(part)) for part in payload.split(byte_counts)]

    def get_shard(self, row_count: int, rank: int | None = None) -> slice:
        """Return the rows out of `row_count` that `rank` computes, by default this rank."""
        rank = self.rank if rank is None else rank
        return slice(row_count * rank // self.world_size, row_count * (rank + 1) // self.world_size)

    def map_rows(self, row_count: int, compute_shard: Callable[[slice], Sequence[Tensor]]) -> list[Tensor]:
        """Run `compute_shard` on this rank's rows, and return its per-row results for all `row_count` rows."""
        results = compute_shard(self.get_shard(row_count))
        if self.world_size == 1:
            return list(results)
        return [
            self.concatenate(result) if result.shape[1:].numel() else result.new_empty(row_count, 0)
            for result in results
        ]

    def _gather_rows(self, rows: Tensor) -> tuple[Tensor, list[int]]:
        # Rows travel as bytes, because no process-group backend supports every dtype. `contiguous()` leaves the
        # stride of a single element arbitrary, which `view(dtype)` refuses.
        values = rows.contiguous().as_strided([rows.numel()], [1])
        payload, byte_counts = self.gather_bytes(values.view(torch.uint8))
        if not len(payload):
            return rows[:0], byte_counts
        return payload.view(rows.dtype).view(-1, *rows.shape[1:]), byte_counts


class _Operation(IntEnum):
    """What a rank is about to do."""

    GATHER = 0
    SUM = 1
    FINISH = 2
    FAIL = 3


class RemoteCommunicator(Communicator, ABC):
    """Several processes.

    Before each collective the ranks exchange a status of two integers: the next operation and its size in bytes. A rank
    that raises sends one more status, `FAIL`. The other ranks receive it in their next status exchange, and raise.
    """

    transport_device: torch.device  # holds the buffers of a collective
    _failure: RuntimeError | None = None  # set once all ranks know of it; no status is exchanged afterwards

    @abstractmethod
    def _all_gather(self, received: Tensor, sent: Tensor) -> None:
        """Fill the `[world_size, size]` buffer `received` with every rank's `[size]` tensor `sent`."""

    @override
    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._failure is None:
                self._exchange_status(_Operation.FAIL, message=f"{type(error).__name__}: {error}")
            raise
        self._exchange_status(_Operation.FINISH)

    @override
    def gather_bytes(self, payload: Tensor) -> tuple[Tensor, list[int]]:
        byte_counts = self._exchange_status(_Operation.GATHER, len(payload))
        buffers = self._allocate_buffers(byte_counts, payload.device)
        if sum(byte_counts) > _MAX_UNCHECKED_BYTES:
            self._exchange_status(_Operation.GATHER)  # reports a failed allocation
        return self._gather_in_chunks(payload, byte_counts, *buffers), byte_counts

    def _allocate_buffers(self, byte_counts: list[int], device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output on `device`, and the send and receive buffers for one chunk."""
        max_chunk_bytes = MAX_CHUNK_BYTES.get(self.transport_device.type, MAX_CHUNK_BYTES["cpu"])
        chunk_size = max(min(max(byte_counts), max_chunk_bytes // self.world_size), 1)
        output = memory.empty([sum(byte_counts)], torch.uint8, device)
        sent = torch.zeros(chunk_size, dtype=torch.uint8, device=self.transport_device)
        return output, sent, sent.new_empty(self.world_size, chunk_size)

    def _gather_in_chunks(
        self, payload: Tensor, byte_counts: list[int], output: Tensor, sent: Tensor, received: Tensor
    ) -> Tensor:
        output_parts = output.split(byte_counts)
        for start in range(0, max(byte_counts), len(sent)):
            chunk = slice(start, start + len(sent))
            sent[: len(payload[chunk])] = payload[chunk]
            self._run_collective(self._all_gather, received, sent)
            for output_part, received_chunk in zip(output_parts, received, strict=True):
                output_part[chunk] = received_chunk[: len(output_part[chunk])]
        return output

    def _exchange_status(self, operation: _Operation, size: int = 0, message: str = "") -> list[int]:
        """Return every rank's `size`. Raise if another rank has failed, or requests another operation."""
        if self._failure is not None:
            raise self._failure
        encoded_message = _encode_text(message)
        status = torch.tensor([operation, size or len(encoded_message)], device=self.transport_device)
        statuses = status.new_empty(self.world_size, 2)
        self._run_collective(self._all_gather, statuses, status)
        operations, sizes = statuses.T.tolist()
        if _Operation.FAIL in operations:
            failed_rank = operations.index(_Operation.FAIL)
            byte_counts = [sizes[rank] if rank == failed_rank else 0 for rank in range(self.world_size)]
            buffers = self._allocate_buffers(byte_counts, encoded_message.device)
            remote_message = _decode_text(self._gather_in_chunks(encoded_message, byte_counts, *buffers))
            self._failure = RuntimeError(f"Rank {failed_rank} failed with {remote_message}")
        elif len(set(operations)) > 1 or (operation == _Operation.SUM and len(set(sizes)) > 1):
            names = [_Operation(code).name for code in operations]
            self._failure = RuntimeError(
                f"Collective mismatch: ranks requested operations {names} with sizes {sizes}. Every rank must call "
                "`compute()` on the same metrics, with the same options, in the same order."
            )
        if self._failure is not None and operation != _Operation.FAIL:
            raise self._failure
        return sizes

    def _run_collective(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, **kwargs)
        except Exception as error:  # the connection is broken, so no status can be sent
            self._failure = RuntimeError(f"Communication between the ranks failed: {error}")
            raise


class ProcessGroupCommunicator(RemoteCommunicator):
    """The ranks of a `torch.distributed` process group."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group = group
        self.rank = dist.get_rank(group)
        self.world_size = dist.get_world_size(group)
        backend_by_device_type = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        if backend_by_device_type.get(device.type, "gloo") != "gloo":
            self.transport_device = device
        elif "cpu" in backend_by_device_type:
            self.transport_device = torch.device("cpu")
        else:
            self.transport_device = torch.device(next(iter(backend_by_device_type)))

    @override
    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.to(self.transport_device).contiguous()
        self._exchange_status(_Operation.SUM, total.nbytes)
        self._run_collective(dist.all_reduce, total, group=self.group)
        return total.to(tensor.device)

    @override
    def _all_gather(self, received: Tensor, sent: Tensor) -> None:
        dist.all_gather_into_tensor(received.view(-1), sent, group=self.group)


class CallbackCommunicator(RemoteCommunicator):
    """The ranks that a user's `dist_sync_fn` reaches. It does not reveal this process's rank, so no work is shared."""

    def __init__(self, dist_sync_fn: Callable[..., list[Tensor]], group: Any, device: torch.device) -> None:
        self.dist_sync_fn = dist_sync_fn
        self.group = group
        self.transport_device = device
        self.world_size = len(dist_sync_fn(torch.zeros(1, device=device), group=group))

    @override
    def _all_gather(self, received: Tensor, sent: Tensor) -> None:
        for row, remote_row in zip(received, self.dist_sync_fn(sent, group=self.group), strict=True):
            row.copy_(remote_row)


def _encode_text(text: str) -> Tensor:
    """Return `text` as a uint8 tensor on the CPU."""
    if not text:  # `frombuffer` refuses an empty buffer
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(text.encode(errors="replace")), dtype=torch.uint8)


def _decode_text(payload: Tensor) -> str:
    """Invert `_encode_text`."""
    return payload.cpu().numpy().tobytes().decode()


LOCAL_COMMUNICATOR = Communicator()
