"""The command as a real process, alone and under torchrun; and `corrmetrics compile`."""

import importlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import torch_corrmetrics
from tests.cli.helpers import DATASET, MAP, TRUTH

# Each rank runs several commands in one process group, so that it imports torch once, and records its pair count.
RANK_SCRIPT = """
import json, os, sys
import torch.distributed as dist
from torch_corrmetrics import CorrespondenceEvaluator
from torch_corrmetrics.cli import embedding, main

init_process_group = dist.init_process_group
dist.init_process_group = lambda *args, **kwargs: dist.is_initialized() or init_process_group(*args, **kwargs)
dist.destroy_process_group = lambda: None
work = {"pair_count": 0}
update = CorrespondenceEvaluator.update
score_candidates = embedding.score_candidates

def count_and_update(evaluator, batch, **inputs):
    work["pair_count"] += len(batch)
    return update(evaluator, batch, **inputs)

def record_shard_and_score(*args, communicator, **kwargs):
    work["first_row"] = communicator.get_shard(60).start
    return score_candidates(*args, communicator=communicator, **kwargs)

CorrespondenceEvaluator.update = count_and_update
embedding.score_candidates = record_shard_and_score
*valid_lines, invalid_line = json.load(open("command_lines.json"))
for command_line in valid_lines:
    assert main(command_line.split()) == 0
with open(f"work{os.environ['RANK']}.json", "w") as file:
    json.dump(work, file)
sys.exit(main(invalid_line.split()))
"""


def run_python(*arguments):
    python_path = os.pathsep.join([str(Path(torch_corrmetrics.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=240, env=environment)


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port}"]
    return run_python("-m", "torch.distributed.run", *options, *arguments)


@pytest.mark.parametrize(("command_line", "exit_status"), [("", 0), ("dataset --help", 0), ("embedding --k", 2)])
def test_help_and_usage_errors_import_nothing_heavy(command_line, exit_status):
    process = run_python("-X", "importtime", "-m", "torch_corrmetrics", *command_line.split())
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer.main" in imported_modules
    assert not imported_modules & {"torch", "numpy", "matplotlib"}
    assert process.returncode == exit_status
    assert ("Usage: corrmetrics" in process.stdout) == (exit_status == 0)


@pytest.mark.parametrize(("module", "extra"), [("typer", "cli"), ("matplotlib", "plot")])
def test_missing_extra_is_named(cli, samples, monkeypatch, module, extra):
    importlib.import_module("torchmetrics")  # which imports matplotlib if that is installed
    monkeypatch.setitem(sys.modules, module, None)
    assert f"'{extra}' extra" in cli.get_error("embedding high.npy low.npy --plot a.png")


def test_compile_passes_its_options(cli, monkeypatch):
    calls = []

    def record_call(device, **options):
        calls.append((device, options))
        return Path("kernel_cache")

    monkeypatch.setattr(torch_corrmetrics, "compile_kernels", record_call)
    assert re.fullmatch(r"Compiled the kernels into kernel_cache in [\d.]+ s\.\n", cli.run("compile").stdout)
    assert cli.run("compile --device cpu --width 50 --width 768").exit_status == 0
    assert calls == [("cpu", {}), ("cpu", {"widths": [50, 768]})]
    assert "--device gpu cannot be used" in cli.get_error("compile --device gpu")


def test_two_ranks_share_the_work_and_report_once(cli, samples, ring, pairs):
    command_lines = [
        f"{MAP} {TRUTH}",
        "reconstruction ring.npy angle.npy",
        "embedding high.npy low.npy --metrics trustworthiness stress --plot embedding.svg",
        f"{DATASET} --csv pairs.csv --plot dataset.svg",
        f"{DATASET} --pairs pairs.txt --protocol ulrssm --curves curves.csv",
    ]
    Path("pairs.txt").write_text("s_1 s_0 near\ns_0 s_1 far\ns_1 s_2 far\n")  # one rank has no "near" pair
    Path("invalid").mkdir()
    Path("invalid/s_0_to_s_0.txt").write_text(Path("maps/s_0_to_s_0.txt").read_text())
    Path("invalid/s_2_to_s_2.txt").write_text("1\n2\nthree\n")  # only rank 1 reads it
    invalid_line = "dataset --shapes shapes --corr corr --maps invalid --base 0 --corr-base 1"
    Path("rank_script.py").write_text(RANK_SCRIPT)
    Path("command_lines.json").write_text(json.dumps([*(f"{line} --json" for line in command_lines), invalid_line]))
    process = run_torchrun("rank_script.py")

    assert process.returncode == 1
    (message,) = [line for line in process.stderr.splitlines() if line.startswith("corrmetrics:")]
    assert "invalid/s_2_to_s_2.txt: row 3 contains 'three'" in message
    assert all(Path(name).exists() for name in ("embedding.svg", "dataset.svg"))
    distributed_csv = Path("pairs.csv").read_text()
    expected = [pytest.approx(cli.get_scores(line.partition(" --plot")[0]), rel=1e-12) for line in command_lines]
    assert [json.loads(line) for line in process.stdout.splitlines()] == expected
    assert distributed_csv == Path("pairs.csv").read_text()
    assert json.loads(Path("work0.json").read_text()) == {"pair_count": 1 + 4 + 1, "first_row": 0}
    assert json.loads(Path("work1.json").read_text()) == {"pair_count": 5 + 2, "first_row": 30}
