import pytest

from tests.processes import run_python


def test_kernels_compile_for_an_h100_once_for_all_sizes():
    """One case of each operation. All cases on all cards take minutes, so only `.ci/run` compiles those."""
    pytest.importorskip("triton")
    pattern = "boxes, width 2|pairs: moments|row sums: maximum|soft maps: matrix|paths"
    lines = run_python("-m", "tests.engine.compile_kernels", "--cards", "90", "--cases", pattern).splitlines()
    assert len(lines) == 5
    assert all(line.endswith(": compiles") for line in lines), lines
