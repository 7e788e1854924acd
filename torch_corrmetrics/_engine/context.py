"""How one computation runs: its backend, the ranks that share it, and its progress bar."""

import contextvars
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR, Communicator
from torch_corrmetrics._engine.runtime.threads import run_in_threads

PROGRESS_DELAY_SECONDS = 3.0


@dataclass(frozen=True)
class ExecutionContext:
    """The settings that every engine operation takes besides its data.

    Attributes:
        backend: the user's `backend` option.
        communicator: the ranks that share the computation.
        progress: whether a long loop shows a progress bar on a terminal.
    """

    backend: str = "auto"
    communicator: Communicator = LOCAL_COMMUNICATOR
    progress: bool = True

    def iterate_blocks(self, rows: slice, block_size: int, label: str) -> Generator[slice, None, None]:
        """Yield slices of at most `block_size` rows. A progress bar appears after `PROGRESS_DELAY_SECONDS`."""
        start_time = time.monotonic()
        progress_bar = None
        try:
            for block in split_range(rows, block_size):
                yield block
                if progress_bar is not None:
                    progress_bar.update(block.stop - block.start)
                    continue
                is_slow = time.monotonic() - start_time > PROGRESS_DELAY_SECONDS
                if is_slow and block.stop < rows.stop and self._should_show_progress():
                    from tqdm import tqdm

                    row_count = rows.stop - rows.start
                    progress_bar = tqdm(desc=label, initial=block.stop - rows.start, total=row_count, leave=False)
        finally:
            if progress_bar is not None:
                progress_bar.close()

    def run_parallel(self, process_block: Callable[[slice], object], rows: slice, block_size: int, label: str) -> None:
        """Call `process_block`, which must release the GIL, on each block of rows in `torch.get_num_threads()` threads.

        Unlike a parallel loop in numba, this handles Ctrl-C between blocks.
        """
        block_count = math.ceil((rows.stop - rows.start) / max(block_size, 1))
        thread_count = min(torch.get_num_threads(), block_count)
        blocks = self.iterate_blocks(rows, block_size, label)
        if thread_count <= 1:
            for block in blocks:
                process_block(block)
            return
        lock = threading.Lock()
        caller_variables = contextvars.copy_context()  # `set_compilation_allowed` must apply in the worker threads too

        def get_next_block() -> slice | None:
            with lock:
                return next(blocks, None)

        def process_remaining_blocks() -> None:
            try:
                while block := get_next_block():
                    caller_variables.copy().run(process_block, block)
            finally:  # an exception in one thread stops the others
                with lock:
                    blocks.close()

        run_in_threads(process_remaining_blocks, thread_count)
        process_remaining_blocks()  # blocks remain only if a signal interrupted the threads before they started

    def _should_show_progress(self) -> bool:
        rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else int(os.environ.get("RANK", "0"))
        return self.progress and rank == 0 and sys.stderr is not None and sys.stderr.isatty()


def split_range(rows: slice, block_size: int) -> Iterator[slice]:
    """Yield consecutive slices of at most `block_size` rows."""
    block_size = max(block_size, 1)
    for start in range(rows.start, rows.stop, block_size):
        yield slice(start, min(start + block_size, rows.stop))
