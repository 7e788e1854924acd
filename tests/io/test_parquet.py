"""Parquet files and directories."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.io.helpers import TABLE
from torch_corrmetrics.io.arrays import read_rows

FRAME = pd.DataFrame(TABLE, columns=["x", "y"])
IDS = [40, 10, 30, 20]
COLUMNS = {"x": FRAME["x"].to_numpy(), "y": FRAME["y"].to_numpy()}
WRITERS = {
    "Arrow dtypes": lambda path: FRAME.convert_dtypes(dtype_backend="pyarrow").to_parquet(path),
    "nullable dtypes": lambda path: FRAME.convert_dtypes().to_parquet(path),
    "decimals": lambda path: FRAME.map(lambda value: Decimal(str(value))).to_parquet(path),
    "MultiIndex columns": lambda path: pd.concat({"umap": FRAME}, axis=1).to_parquet(path),
    "MultiIndex rows": lambda path: FRAME.set_axis(pd.MultiIndex.from_arrays([[1, 1, 2, 2], IDS])).to_parquet(path),
    "named index": lambda path: FRAME.set_axis(pd.Index(IDS, name="cell")).to_parquet(path),
    "index without metadata": lambda path: pq.write_table(pa.table({**COLUMNS, "__index_level_0__": IDS}), path),
    "struct and binary": lambda path: pq.write_table(
        pa.table({"meta": [{"a": 1}] * 4, **COLUMNS, "image": [b"\xff"] * 4, "tags": [["a"]] * 4}), path
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_flat_columns(tmp_path, name):
    WRITERS[name](tmp_path / "a.parquet")
    np.testing.assert_allclose(read_rows(tmp_path / "a.parquet").values, TABLE, rtol=1e-15)


def test_multiindex_headings_are_joined(tmp_path):
    WRITERS["MultiIndex columns"](tmp_path / "a.parquet")
    assert read_rows(f"{tmp_path}/a.parquet:umap/y").values[:, 0].tolist() == FRAME["y"].tolist()


def test_range_index_is_kept_as_row_names(tmp_path):
    FRAME[::-1].to_parquet(tmp_path / "a.parquet")
    assert [3, 2, 1, 0] in [list(names) for names in read_rows(tmp_path / "a.parquet").row_name_columns]


@pytest.mark.parametrize(
    "vectors",
    [
        pa.array(TABLE),
        pa.array(TABLE, pa.list_(pa.float64(), 2)),
        pa.array(TABLE, pa.large_list(pa.float64())),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(TABLE)),
    ],
)
def test_vector_column_with_an_id(tmp_path, vectors):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"score": [0.5] * 4, "vector": vectors, "sample_id": IDS}), path, row_group_size=3)
    rows = read_rows(f"{path}:vector")
    assert rows.values.tolist() == TABLE
    assert [list(names) for names in rows.row_name_columns] == [IDS]
    with pytest.raises(ValueError, match=r"a\.parquet:vector"):
        read_rows(path)


@pytest.mark.parametrize(
    ("column", "message"),
    [([[1.0, 2.0], [3.0]], "list 2 has 1"), ([[1.0, 2.0], None], "list 2 has 0"), ([{"a": 1}] * 2, "neither numbers")],
)
def test_invalid_column_is_rejected(tmp_path, column, message):
    pq.write_table(pa.table({"vector": column}), tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=message):
        read_rows(f"{tmp_path}/a.parquet:vector")


def test_unselected_column_is_not_loaded(tmp_path):
    path = tmp_path / "a.parquet"
    FRAME.assign(z=[1.5, 2.5, 3.5, 4.5]).to_parquet(path)
    chunk = pq.read_metadata(path).row_group(0).column(2)
    with path.open("r+b") as stream:
        stream.seek(chunk.dictionary_page_offset)
        stream.write(b"\xff" * chunk.total_compressed_size)
    assert read_rows(f"{path}:x,y").values.tolist() == TABLE
    with pytest.raises(ValueError, match=r"Cannot read .*a\.parquet"):
        read_rows(path)


def test_part_files_are_read_in_numeric_order(tmp_path):
    for row_index, part_number in enumerate([1, 2, 10, 11]):
        FRAME[row_index : row_index + 1].to_parquet(tmp_path / f"part.{part_number}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read_rows(tmp_path).values.tolist() == TABLE
    assert read_rows(f"{tmp_path}:y").values[:, 0].tolist() == FRAME["y"].tolist()


def test_partition_key_is_not_data(tmp_path):
    FRAME.assign(day=[1, 1, 2, 2]).to_parquet(tmp_path / "a", partition_cols=["day"])
    with pytest.warns(UserWarning, match="grouped by day"):
        assert read_rows(tmp_path / "a").values.tolist() == TABLE
