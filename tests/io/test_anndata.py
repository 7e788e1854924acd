"""AnnData stores."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from torch_corrmetrics.io.arrays import read_rows
from torch_corrmetrics.io.columns import ReadOptions

COUNTS = np.array([[0, 2, 0, 0], [1, 0, 0, 0], [0, 0, 3, 0]], np.float32)
CELL_NAMES = ["AAC", "TTG", "CGé"]


@pytest.fixture
def cells():
    obs = {"type": pd.Categorical(["T", None, "B"]), "x": [0.5, 1.5, 2.5], "y": pd.array([4, None, 6], "Int64")}
    cells = anndata.AnnData(scipy.sparse.csr_matrix(COUNTS), pd.DataFrame(obs, CELL_NAMES))
    cells.layers["counts"] = scipy.sparse.csc_matrix(2 * COUNTS)
    cells.layers["dense"] = 3 * COUNTS
    cells.obsm["_latent"] = COUNTS[:, :2]
    cells.obsm["table"] = pd.DataFrame(COUNTS, CELL_NAMES, list("dcba")).assign(region=["p", "q", "p"])
    cells.raw = cells
    return cells


@pytest.mark.parametrize(("suffix", "options"), [("h5ad", {}), ("h5ad", {"compat": "0.14"}), ("zarr", {})])
def test_every_element(tmp_path, cells, suffix, options):
    path = tmp_path / f"cells.{suffix}"
    getattr(cells, f"write_{suffix}")(path, **options)
    for key, expected in {"X": COUNTS, "raw/X": COUNTS, "layers/counts": 2 * COUNTS}.items():
        assert read_rows(f"{path}:{key}").values.toarray().tolist() == expected.tolist()
    dense_elements = {
        "layers/dense": 3 * COUNTS,
        "obsm/_latent": COUNTS[:, :2],
        "obsm/table": COUNTS,
        "obsm/table/c..a": COUNTS[:, 1:],
        "obs/x,y": [[0.5, 4], [1.5, np.nan], [2.5, 6]],
    }
    for key, expected in dense_elements.items():
        np.testing.assert_array_equal(read_rows(f"{path}:{key}").values, expected)
    labels = read_rows(f"{path}:obs/type", ReadOptions("labels"))
    assert pd.Series(labels.values[:, 0]).fillna("").tolist() == ["T", "", "B"]
    assert list(labels.row_name_columns[0]) == CELL_NAMES
    for argument in (path, f"{path}:obsm/X_tsne"):
        with pytest.raises(ValueError, match=r"among: X, raw/X, layers/counts, .*obsm/_latent.*obs/type"):
            read_rows(argument)


def test_keys_with_slashes(tmp_path, cells):
    cells.obs["CD4/CD8"] = [0.25, 0.5, 2.0]
    cells.obsm["scvi/seed0"] = COUNTS[:, 1:]
    path = tmp_path / "cells.h5ad"
    cells.write_h5ad(path, compat="0.14")
    assert read_rows(f"{path}:obs/CD4/CD8").values.tolist() == [[0.25], [0.5], [2.0]]
    assert read_rows(f"{path}:obsm/scvi/seed0").values.tolist() == COUNTS[:, 1:].tolist()


def test_unselected_elements_are_not_loaded(tmp_path, cells):
    path = tmp_path / "cells.h5ad"
    cells.write_h5ad(path)
    with h5py.File(path, "r+") as file:
        del file["X/data"]
        del file["obs/type/codes"]
        file["layers/dense"].attrs["encoding-version"] = "99.0.0"
    assert read_rows(f"{path}:obsm/_latent").values.shape == (3, 2)
    assert read_rows(f"{path}:obs/x").values.shape == (3, 1)
    with pytest.raises(ValueError, match=r"cells\.h5ad: anndata cannot decode /layers/dense"):
        read_rows(f"{path}:layers/dense")


def test_anndata_0_7_encoding(tmp_path):
    path = tmp_path / "old.h5ad"
    with h5py.File(path, "w") as file:
        file["X"] = COUNTS
        obs = file.create_group("obs")
        obs.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0", "_index": "_index"})
        obs.attrs["column-order"] = ["type"]
        obs.create_dataset("_index", data=CELL_NAMES, dtype=h5py.string_dtype())
        categories = obs.create_dataset("__categories/type", data=["B", "T"], dtype=h5py.string_dtype())
        obs["type"] = np.array([1, 0, 1], np.int8)
        obs["type"].attrs["categories"] = categories.ref
    assert read_rows(f"{path}:X").values.tolist() == COUNTS.tolist()
    labels = read_rows(f"{path}:obs/type", ReadOptions("labels"))
    assert labels.values[:, 0].tolist() == ["T", "B", "T"]
    assert list(labels.row_name_columns[0]) == CELL_NAMES
