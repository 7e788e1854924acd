"""Binary array formats, Matrix Market, and the size limit."""

import gzip
import json
import struct
import sys
import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from scipy.io import mmwrite, savemat

from tests.io.helpers import CSV, TABLE, save_mat_v73, write_file
from torch_corrmetrics.io import errors, text
from torch_corrmetrics.io.arrays import Archive, read_rows

COUNTS = np.array([[0, 2, 0, 0], [1, 0, 0, 0], [0, 0, 3, 0]], np.float32)
MATRIX_MARKET_HEADER = "%%MatrixMarket matrix coordinate integer general\n% a comment\n2 2 2\n"


@pytest.mark.parametrize("suffix", ["npz", "mat"])
def test_archive_key_selects_an_array(tmp_path, suffix):
    path = tmp_path / f"two.{suffix}"
    if suffix == "npz":
        np.savez(path, a=TABLE, b=["text"])
    else:
        savemat(path, {"a": TABLE, "b": "text"})
    assert Archive(path).names == ["a", "b"]
    assert read_rows(f"{path}:a").values.tolist() == TABLE
    for argument, message in [(path, "contains 2 arrays"), (f"{path}:c", "no array 'c'")]:
        with pytest.raises(ValueError, match=f"{message}.* among: a, b"):
            read_rows(argument)
    with pytest.raises(ValueError, match="real numbers"):
        read_rows(f"{path}:b")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "objects.npz", a=np.array([{}]))
    for name in ("objects.npy", "objects.npz"):
        with pytest.raises(ValueError, match="Object arrays cannot be loaded"):
            read_rows(tmp_path / name)


@pytest.mark.parametrize("suffix", ["npy", "npz", "mat"])
def test_truncated_binary_file(tmp_path, suffix):
    savers = {"npy": np.save, "npz": np.savez_compressed, "mat": lambda path, array: savemat(path, {"a": array})}
    path = tmp_path / f"file.{suffix}"
    savers[suffix](path, TABLE)
    content = path.read_bytes()
    for length in range(0, len(content), 7):
        with pytest.raises(ValueError, match=rf"file\.{suffix}"):
            read_rows(write_file(tmp_path, content[:length], path.name))


def test_unsupported_encodings_and_formats_are_named(tmp_path):
    with pytest.raises(ValueError, match="not UTF-8"):
        read_rows(write_file(tmp_path, CSV.encode("utf-16")))
    pd.DataFrame(TABLE).to_pickle(tmp_path / "file.pkl")
    pd.DataFrame(TABLE, columns=["x", "y"]).to_feather(tmp_path / "file.feather")
    write_file(tmp_path, json.dumps(TABLE), "file.json")
    for suffix in (".pkl", ".feather", ".json"):
        with pytest.raises(ValueError, match=f"the format {suffix} is not supported"):
            read_rows(tmp_path / f"file{suffix}")


@pytest.mark.parametrize("name", ["a.csv", "a.mat:a", "a.npy", "a.mtx", "a.h5ad", "a.zarr", "a.parquet"])
def test_missing_file(tmp_path, name):
    with pytest.raises(FileNotFoundError):
        read_rows(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [("a.h5ad", "anndata", "files"), ("a.parquet", "pyarrow", "files"), ("a.csv", "pandas", "cli")],
)
def test_missing_extra_is_named(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f"'{extra}' extra"):
        read_rows(write_file(tmp_path, CSV, name))


def test_matlab_v73(tmp_path):
    path = tmp_path / "new.mat"
    save_mat_v73(path, {"x": COUNTS, "title": "hi"})
    assert read_rows(f"{path}:x").values.tolist() == COUNTS.tolist()
    with pytest.raises(ValueError, match="of the class char"):
        read_rows(f"{path}:title")


def pack_mat_element(type_code, payload):
    padding = b"\0" * (-len(payload) % 8)
    return struct.pack("<2I", type_code, len(payload)) + payload + padding


def test_matlab_object_before_an_array(tmp_path):
    """MATLAB stores a `table` as a matrix element (14) of the opaque class (17), which has no dimensions."""
    path = tmp_path / "session.mat"
    savemat(path, {"reference": np.arange(6, dtype=np.uint32)})
    reference = path.read_bytes()[128:]
    names = [pack_mat_element(1, name) for name in (b"trials", b"MCOS", b"table")]
    table = pack_mat_element(14, b"".join([pack_mat_element(6, struct.pack("<2I", 17, 0)), *names, reference]))
    savemat(path, {"x": TABLE}, do_compression=True)
    content = path.read_bytes()
    path.write_bytes(content[:128] + table + content[128:])
    assert read_rows(path).values.tolist() == TABLE
    with pytest.raises(ValueError, match="MATLAB objects"):
        read_rows(f"{path}:trials")


SPARSE_WRITERS = {
    "csr.npz": scipy.sparse.save_npz,
    "coo.npz": lambda path, matrix: scipy.sparse.save_npz(path, matrix.tocoo()),
    "a.mtx": mmwrite,
    "a.mat": lambda path, matrix: savemat(path, {"x": matrix}),
    "new.mat": lambda path, matrix: save_mat_v73(path, {"x": matrix}),
    "a.pt": lambda path, matrix: torch.save(torch.tensor(matrix.toarray()).to_sparse(), path),
}


@pytest.mark.parametrize("name", SPARSE_WRITERS)
def test_sparse_files_stay_sparse(tmp_path, name):
    SPARSE_WRITERS[name](tmp_path / name, scipy.sparse.csr_array(COUNTS))
    values = read_rows(tmp_path / name).values
    assert values.format == "csr"
    assert values.toarray().tolist() == COUNTS.tolist()


def test_out_of_range_sparse_index_is_rejected(tmp_path):
    matrix = scipy.sparse.csc_array(COUNTS)
    matrix.indices[0] = 10**6
    scipy.sparse.save_npz(tmp_path / "bad.npz", matrix)
    with pytest.raises(ValueError, match=r"Cannot read .*bad\.npz"):
        read_rows(tmp_path / "bad.npz")


@pytest.mark.parametrize("body", ["1 1 3e+02\n2 2 7\n", "1 1 300\n2 2 7\t", "1 1 300\r\n2 2 7\r", "1 1 300\n\n2 2 7.0"])
@pytest.mark.parametrize("name", ["a.mtx", "a.mtx.gz"])
def test_matrix_market_dialects(tmp_path, body, name):
    content = (MATRIX_MARKET_HEADER + body).encode()
    path = write_file(tmp_path, gzip.compress(content) if name.endswith(".gz") else content, name)
    assert read_rows(path).values.toarray().tolist() == [[300, 0], [0, 7]]


@pytest.mark.parametrize("matrix", [COUNTS, COUNTS.T @ COUNTS + 1, np.array([[np.nan, 1], [np.inf, 2]])])
def test_dense_matrix_market(tmp_path, matrix):
    mmwrite(tmp_path / "a.mtx", matrix)
    np.testing.assert_array_equal(read_rows(tmp_path / "a.mtx").values, matrix)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 1 3\n2 2 7,5\n", "line 5 contains '7,5'"),
        ("1 1 3.0D+02\n2 2 7\n", r"line 4 contains '3.0D\+02'"),
        ("1 1 3\n2 2 7x", "line 5 contains '7x'"),
        ("1 1 3\n2 2 7 500\n", "but 7 fields follow"),
        ("1 1 3\n", "but 3 fields follow"),
        ("1 1 3\n2 3 7\n", "out of bounds"),
    ],
)
def test_invalid_matrix_market_is_rejected(tmp_path, body, message):
    with pytest.raises(ValueError, match=rf"a\.mtx: .*{message}"):
        read_rows(write_file(tmp_path, MATRIX_MARKET_HEADER + body, "a.mtx"))


ZEROS = np.zeros((2**16, 8))  # 4 MiB
OVERSIZED_WRITERS = {
    "a.npy": lambda path: np.save(path, ZEROS),
    "a.npz": lambda path: np.savez_compressed(path, ZEROS),
    "a.mat": lambda path: savemat(path, {"x": ZEROS}, do_compression=True),
    "new.mat": lambda path: save_mat_v73(path, {"x": ZEROS}),
    "a.csv.gz": lambda path: path.write_bytes(gzip.compress(b"x,y\n" + b"0,0\n" * 2**21, 1)),
    "a.parquet": lambda path: pd.DataFrame(ZEROS).add_prefix("x").to_parquet(path),
    "a.h5ad:X": lambda path: anndata.AnnData(ZEROS.T).write_h5ad(path, compression="lzf"),
    "entries.mtx": lambda path: path.write_text(MATRIX_MARKET_HEADER.replace("2 2 2", "2 2 9000000") + "1 1 3\n"),
    "rows.mtx": lambda path: path.write_text(MATRIX_MARKET_HEADER.replace("2 2 2", "9000000 2 1") + "1 1 3\n"),
}


@pytest.mark.parametrize("argument", OVERSIZED_WRITERS)
def test_oversized_file_is_rejected_before_it_is_loaded(tmp_path, monkeypatch, argument):
    name = argument.partition(":")[0]
    OVERSIZED_WRITERS[argument](tmp_path / name)
    monkeypatch.setattr(errors, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(errors, "get_free_bytes", lambda device: 2**21)
    monkeypatch.setattr(text, "CHUNK_BYTES", 2**18)
    import pyarrow.dataset  # noqa: F401  # so that importing it is not traced

    tracemalloc.start()
    try:
        with pytest.raises(MemoryError, match=f"{name}: .*The limit is the free memory"):
            read_rows(tmp_path / argument)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    if name != "a.mat":  # to read a header, SciPy decompresses one block, which here is the whole array
        assert peak_bytes < 3 * 2**20


def test_impossible_declared_shape_names_the_file(tmp_path):
    with open(tmp_path / "a.npy", "wb") as stream:
        np.lib.format.write_array_header_2_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (2**58, 2)})
    with pytest.raises(MemoryError, match=r"a\.npy: .*The limit is the free memory"):
        read_rows(tmp_path / "a.npy")
