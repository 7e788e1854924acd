import json

import pytest
import torch
from hypothesis import settings

from benchmarks.data import find_data_directory

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(scope="session")
def data_dir():
    return find_data_directory() or pytest.skip("the real data are absent: set CORRMETRICS_DATA to their directory")


@pytest.fixture(scope="session")
def expected(data_dir):
    """`expected[case][call]` is the value that this call must return, as a `pytest.approx` with its tolerance."""
    cases = json.loads((data_dir / "expected.json").read_text())
    return {
        case: {row["call"]: pytest.approx(row["value"], abs=row["tolerance"], rel=0) for row in rows}
        for case, rows in cases.items()
    }
