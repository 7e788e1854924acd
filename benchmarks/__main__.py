"""Time the package beside its peers. The exit code is 1 if a target is missed or the values differ."""

import argparse
import importlib
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import threadpoolctl
import torch

import torch_corrmetrics
from benchmarks.data import Sampler
from benchmarks.harness import Case, run_cases

AREAS = (
    "first_call",
    "neighbors",
    "widths",
    "scale",
    "pairs",
    "sparse",
    "measures",
    "representations",
    "kernels",
    "correspondence",
    "predictions",
    "geodesics",
    "reconstruction",
    "cli",
    "ranks",
    "gpu",
)
ROUND_SECONDS = {"targets": 0.15, "sweep": 0.02}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS)} (default: all)")
    parser.add_argument("--suite", choices=ROUND_SECONDS, help="default: both")
    parser.add_argument("--device", help="default: the CPU, then a GPU if there is one")
    parser.add_argument("--match", default="", help="only the cases whose name matches this regular expression")
    parser.add_argument("--seed", type=int, default=0, help="draws the sizes and the data of the sweep (default: 0)")
    arguments = parser.parse_args()
    if unknown_areas := set(arguments.areas) - set(AREAS):
        parser.error(f"unknown areas {sorted(unknown_areas)}")
    return arguments


def select_cases(area: str, suite: str, device: torch.device, seed: int, pattern: str) -> Iterator[Case]:
    generate_cases = getattr(importlib.import_module(f"benchmarks.{area}"), f"generate_{suite}", None)
    if generate_cases is None:
        return
    cases = generate_cases(device) if suite == "targets" else generate_cases(device, Sampler(seed, area))
    yield from (case for case in cases if re.search(pattern, case.name))


def main() -> int:
    arguments = parse_arguments()
    default_devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    failed_names = []
    start_time = time.perf_counter()
    for device in map(torch.device, [arguments.device] if arguments.device else default_devices):
        if device.type == "cpu" and not arguments.areas:
            torch_corrmetrics.compile_kernels()  # for the warm cases that run in other processes
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
        for suite in [arguments.suite] if arguments.suite else ROUND_SECONDS:
            for area in arguments.areas or AREAS:
                print(f"\n## {area}, {suite}: {device} ({hardware}), torch {torch.__version__}\n")
                area_start_time = time.perf_counter()
                cases = select_cases(area, suite, device, arguments.seed, arguments.match)
                failed_names += run_cases(cases, device, ROUND_SECONDS[suite])
                print(f"\n{area}, {suite}: took {time.perf_counter() - area_start_time:.0f} s")
    for pool in threadpoolctl.threadpool_info():  # a BLAS that misidentifies the CPU makes its peer slow
        if pool.get("architecture"):
            print(f"\n{Path(pool['filepath']).parent.name} ran OpenBLAS's kernels for {pool['architecture']}.")
    print(f"\nSeed {arguments.seed} took {(time.perf_counter() - start_time) / 60:.1f} minutes.")
    print(f"{len(failed_names)} cases failed" + "".join(f"\n- {name}" for name in failed_names))
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
