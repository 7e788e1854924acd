"""`load_indices`."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.io import savemat

from tests.io.helpers import write_file
from torch_corrmetrics import load_indices


@pytest.mark.parametrize(
    "text",
    [
        "0\n3\n-1\n2\n",
        "\ufeff0\r\n3\r\n-1\r\n2\r\n\r\n",
        "0.000000e+00\n3.000000e+00\n-1.000000e+00\n2.000000e+00\n",
        "0.0\n3.0\n-1.0\n2.0",
        "p2p\n0\n3\n-1\n2\n",
        "0 3 -1 2\n",
        "0;3;-1;2",
        "p2p,\n0,\n3,\n-1,\n2,\n",
        "0\n3\nNaN\n2\n",
        'p2p\n0\n3\n""\n2\n',
        ",p2p\n0,0.0\n1,3.0\n2,\n3,2.0\n",
        '"x"\n"1" 0\n"2" 3\n"3" NA\n"4" 2\n',
        "# from B to A\n0,\n3,\n-1,\n2,\n",
        "vertex on A\n0\n3\n-1\n2\n",
        ",0\n0,0\n1,3\n2,-1\n3,2\n",
        "source\ttarget\n0\t0\n1\t3\n2\t-1\n3\t2\n",
    ],
)
def test_text_dialects_are_read_without_pandas(tmp_path, text, monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)  # the core package does not depend on it
    indices = load_indices(write_file(tmp_path, text, "truth.vts"))
    assert indices.dtype == torch.int64
    assert indices.tolist() == [0, 3, -1, 2]


def test_binary_formats(tmp_path):
    np.save(tmp_path / "map.npy", np.array([2, 0, 1], ">u2"))
    savemat(tmp_path / "map.mat", {"T": np.array([3.0, 1, 2])})
    assert load_indices(tmp_path / "map.npy").tolist() == [2, 0, 1]
    assert load_indices(tmp_path / "map.mat", base=1).tolist() == [2, 0, 1]
    assert load_indices(f"{tmp_path}/map.mat:T", n_vertices=3).tolist() == [2, 0, 1]
    np.save(tmp_path / "map.npy", np.array([2, 0, 1], np.float16))
    with pytest.raises(ValueError, match="float16"):
        load_indices(tmp_path / "map.npy")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("0 0 1 2", {}, [0, 0, 1, 2]),
        ("1 4 2", {"n_vertices": 4}, [0, 3, 1]),
        ("0 0 0 0 1 4 2", {"n_vertices": 4}, [-1, -1, -1, -1, 0, 3, 1]),
        ("0 -1 1 4", {"base": 1}, [-1, -1, 0, 3]),
        ("1 3 2", {"base": 0, "n_vertices": 4}, [1, 3, 2]),
        ("1 3 2", {}, "contains no 0.*base=0 or base=1"),
        ("1 3 2", {"n_vertices": 4}, "does not contain 4.*base=0 or base=1"),
        ("0 4 2", {"n_vertices": 4}, "both 0 and 4.*base=0 or base=1"),
        ("0 0 0 0 1 3 2", {"n_vertices": 4}, "4 zeros may mean 'unmatched'"),
        ("1 4 2", {"base": 0, "n_vertices": 4}, "index 4.*looks 1-based"),
        ("0 5 2", {"n_vertices": 4}, "index 5, but the shape has 4"),
        ("0 1.5 2", {}, "entry 2 is 1.5"),
        ("3 nan 1", {"base": 1}, [2, -1, 0]),
        ("0 inf 2", {}, "entry 2 is inf"),
        ("0\n2\n\n1", {}, "blank line follows row 2"),
        ("0\n2\n1,234\n5", {}, "row 3 contains '1,234'"),
        ("0 -2 2", {}, "entry 2 is -2"),
        ("5 1 1\n0 3 2", {}, r"one column.*\[2, 3\]"),
        ("5 1\n0 3\n2 2", {}, [[5, 1], [0, 3], [2, 2]]),
        ("5 1\n1 3\n2 2", {"n_vertices": (9, 3)}, [[4, 0], [0, 2], [1, 1]]),
        ("5 1\n0 3\n2 2", {"n_vertices": (9, 3)}, "columns disagree"),
        ("5 1\n0 4\n2 2", {"n_vertices": (9, 3)}, "index 4, but the shape has 3"),
        ("id,a\n5,1\n0,3", {}, r"file.csv:a"),
        ("0,1\n5,1\n7,3", {}, "header that pandas writes"),
        ("0 1 2", {"base": 2}, "`base` must be"),
    ],
)
def test_base_is_inferred_or_requested(tmp_path, text, options, expected):
    if isinstance(expected, list):
        assert load_indices(write_file(tmp_path, text), **options).tolist() == expected
    else:
        with pytest.raises(ValueError, match=expected):
            load_indices(write_file(tmp_path, text), **options)


def test_landmark_column_is_selected_by_number_or_name(tmp_path):
    path = write_file(tmp_path, "1 7\n2 4\n")
    assert load_indices(f"{path}:1", base=1).tolist() == [0, 1]
    pd.DataFrame({"cat": [5, 0], "lion": [3, 8]}).to_csv(tmp_path / "both.csv")
    assert load_indices(f"{tmp_path}/both.csv:lion", base=0).tolist() == [3, 8]
    assert load_indices(tmp_path / "both.csv").tolist() == [[5, 3], [0, 8]]


def test_pandas_header_is_not_evidence_of_a_base(tmp_path):
    path = tmp_path / "landmarks.csv"
    pd.Series([7, 3, 9]).to_csv(path, index=False)
    for n_vertices in (9, 50):
        with pytest.raises(ValueError, match="header that pandas writes"):
            load_indices(path, n_vertices=n_vertices)
    assert load_indices(path, base=0).tolist() == [0, 7, 3, 9]
    assert load_indices(path.rename(tmp_path / "landmarks.txt")).tolist() == [0, 7, 3, 9]
