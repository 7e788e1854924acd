"""The steps around every scoring command: selecting the device, joining the process group, and reporting."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR, Communicator, ProcessGroupCommunicator
from torch_corrmetrics.cli import get_torchrun_rank
from torch_corrmetrics.cli.outputs import OutputFiles, save_panels
from torch_corrmetrics.cli.report import Report

COLLECTIVE_TIMEOUT = timedelta(days=7)  # the ranks may finish their shards hours apart


class Session:
    """One run of a scoring command.

    Args:
        device: the value of `--device`.
        progress: show progress bars.
        as_json: print the report as JSON.
        output_paths: the value of each output flag. The report needs a writer for each, except for `--plot`.
    """

    def __init__(self, device: str, progress: bool, as_json: bool, output_paths: Mapping[str, Path | None]) -> None:
        self.device = resolve_device(device)
        self.progress = progress
        self.as_json = as_json
        self.outputs = OutputFiles(output_paths)
        self.communicator: Communicator = LOCAL_COMMUNICATOR

    def run(self, compute_report: Callable[[], Report], is_distributed: bool) -> None:
        """Compute the report, print it, and write the output files.

        Under torchrun only rank 0 prints and writes. Unless `is_distributed`, the other ranks return at once.
        """
        rank = get_torchrun_rank()
        if rank and not is_distributed:
            return
        if not rank:
            self.outputs.check_writable()
        process_group = self._join_process_group() if is_distributed and rank is not None else nullcontext()
        with redirect_stdout(sys.stderr), process_group:  # a library's output must not corrupt the JSON
            report = compute_report()
        if not rank:
            print(report.format_json() if self.as_json else report.format_table(), flush=True)
            self.outputs.write({"--plot": partial(save_panels, report.panels), **report.writers})

    @contextmanager
    def _join_process_group(self) -> Iterator[None]:
        # The ranks exchange little data, so gloo also serves GPUs, and works when ranks share one.
        dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
        self.communicator = ProcessGroupCommunicator(None, torch.device("cpu"))
        try:
            with self.communicator.propagate_errors():
                yield
        finally:
            dist.destroy_process_group()


def resolve_device(name: str) -> torch.device:
    """Return the device that `--device` names. Under torchrun, "cuda" is the GPU of the local rank."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda" and get_torchrun_rank() is not None and torch.cuda.is_available():
        name = f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()  # fails on a device without storage, such as "meta"
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the missing backend
        first_sentence = str(error).splitlines()[0].split(". ")[0].rstrip(".!")
        raise ValueError(f"--device {name} cannot be used here: {first_sentence}.") from None
    return probe.device
