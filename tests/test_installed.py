"""The wheel, installed with no extra, KeOps or Triton. `.ci/package` makes that environment and runs these in it."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import torch_corrmetrics as tcm
from benchmarks.meshes import make_torus

pytestmark = pytest.mark.bare_install

ROOT = Path(__file__).parents[1]
BIN_DIRECTORY = Path(sys.executable).parent
PACKAGE = Path(tcm.__file__).parent
# Root ignores file permissions unless it drops CAP_DAC_OVERRIDE.
DROP_DAC_OVERRIDE = (
    [shutil.which("setpriv"), "--bounding-set=-dac_override"] if os.name == "posix" and not os.geteuid() else []
)


def run_command(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def read_output(*command, **options):
    process = run_command(*command, **options)
    assert (process.returncode, process.stderr) == (0, ""), process.stdout + process.stderr
    return process.stdout


def run_job_without_compiler(home):
    command = [*DROP_DAC_OVERRIDE, sys.executable, "-m", "tests.installed_job"]
    return json.loads(read_output(*command, cwd=ROOT, env={"PATH": str(BIN_DIRECTORY), "HOME": str(home)}))


@pytest.fixture(scope="module")
def expected():
    """The job's scores in the development environment, which has everything."""
    stdout = read_output(os.environ["DEVELOPMENT_PYTHON"], "-m", "tests.installed_job", cwd=ROOT)
    return {
        "scores": pytest.approx(json.loads(stdout)["scores"], abs=1e-9),
        "kernels": ["all_pairs", "paths", "neighbors"],
    }


@pytest.fixture
def read_only_directory(tmp_path):
    """Make the package read-only, and return an empty read-only directory."""
    (directory := tmp_path / "read_only").mkdir()
    read_output("chmod", "-R", "a-w", PACKAGE, directory)
    try:
        for path in (PACKAGE, directory):
            assert run_command(*DROP_DAC_OVERRIDE, "touch", path / "written").returncode, f"{path} is still writable"
        yield directory
    finally:
        read_output("chmod", "-R", "u+w", PACKAGE, directory)


def test_the_environment_is_bare():
    assert PACKAGE.is_relative_to(sys.prefix)
    assert [name for name in ("pykeops", "triton") if importlib.util.find_spec(name)] == []
    assert [name for name in ("cc", "gcc", "g++", "clang") if shutil.which(name, path=BIN_DIRECTORY)] == []


def test_a_read_only_install_and_home_give_the_same_scores(read_only_directory, expected):
    assert run_job_without_compiler(home=read_only_directory) == {**expected, "compiled": True}


def test_a_second_process_finds_the_kernels_on_disk(read_only_directory, expected, tmp_path):
    assert run_job_without_compiler(home=tmp_path) == {**expected, "compiled": True}
    assert run_job_without_compiler(home=tmp_path) == {**expected, "compiled": False}


NEEDS_AN_EXTRA = {
    "heat": ("mesh", lambda: tcm.Shape(*make_torus(8, 8), geodesics="heat").distance([0], [20])),
    "robust": ("mesh", lambda: tcm.Shape(*make_torus(8, 8), laplacian="robust").stiffness_and_mass()),
    "cloud": ("mesh", lambda: tcm.Shape(make_torus(8, 8)[0]).area),
    "metric": ("plot", lambda: tcm.Trustworthiness().plot([0.5])),
    "figure": ("plot", lambda: tcm.plot.shepard_diagram(*[make_torus(8, 8)[0]] * 2)),
    "callback": ("lightning", lambda: importlib.import_module("torch_corrmetrics.lightning")),
}


@pytest.mark.parametrize(("extra", "use"), NEEDS_AN_EXTRA.values(), ids=NEEDS_AN_EXTRA)
def test_a_missing_extra_is_named(extra, use):
    with pytest.raises(ModuleNotFoundError, match=rf"\[{extra}\]"):
        use()


def test_the_command_names_its_extra():
    process = run_command(BIN_DIRECTORY / "corrmetrics", "--help")
    assert process.returncode == 1
    assert "[cli]" in process.stderr
    assert len(process.stderr.splitlines()) == 1


def test_a_type_checker_sees_the_exports(tmp_path):
    (tmp_path / "user.py").write_text(
        "import torch_corrmetrics as tcm\n"
        "reveal_type(tcm.Trustworthiness(k=5))\n"
        "reveal_type(tcm.functional.trustworthiness([], []))\n"
        "tcm.Trustworthiness(k='five')\n"
    )
    mypy = [os.environ["DEVELOPMENT_PYTHON"], "-m", "mypy", "--python-executable", sys.executable]
    metric, score, error, _ = run_command(*mypy, "user.py", cwd=tmp_path).stdout.splitlines()
    assert metric.endswith('.Trustworthiness"')
    assert score.endswith('.Tensor"')
    assert 'incompatible type "str"; expected "int"' in error
