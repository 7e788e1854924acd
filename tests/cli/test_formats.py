"""A file as its users save it gives the clean file's result, or a message that names the cause."""

from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from scipy.io import mmwrite, savemat
from scipy.spatial.distance import pdist, squareform

from tests.cli.helpers import MAP, TRUTH
from torch_corrmetrics import functional

CELL_NAMES = [f"cell {i}" for i in range(60)]
CELL_TYPES = np.array(["B cell", "T cell", "type 3"])[np.arange(60) // 7 % 3]


def write_like_r(frame, path, separator=",", corner='""'):
    lines = [separator.join([corner] * bool(corner) + [f'"V{i}"' for i in frame])]
    lines += [separator.join([f'"{i + 1}"', *map(repr, row)]) for i, row in enumerate(frame.to_numpy().tolist())]
    Path(path).write_text("\n".join(lines) + "\n")


def name_columns(frame):
    return frame.add_prefix("axis ")


def write_without_header(frame, path, **options):
    frame.to_csv(path, header=False, index=False, **options)


WRITERS = {
    "bare.csv": write_without_header,
    "crlf.csv": lambda frame, path: write_without_header(frame, path, lineterminator="\r\n"),
    "bom.csv": lambda frame, path: write_without_header(frame, path, encoding="utf-8-sig"),
    "blank_lines.csv": lambda frame, path: Path(path).write_text(frame.to_csv(header=False, index=False) + "\n \n\n"),
    "semicolons.csv": lambda frame, path: write_without_header(frame, path, sep=";"),
    "tabs.tsv": lambda frame, path: write_without_header(frame, path, sep="\t"),
    "header.csv": lambda frame, path: name_columns(frame).to_csv(path, index=False),
    "pandas.csv": lambda frame, path: frame.to_csv(path),
    "shuffled_ids.csv": lambda frame, path: name_columns(frame).set_axis(frame.index[::-1] * 3).to_csv(path),
    "row_names.tsv": lambda frame, path: name_columns(frame).rename(index="cell {}".format).to_csv(path, sep="\t"),
    "spreadsheet.CSV": lambda frame, path: name_columns(frame).to_csv(
        path, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "r.csv": write_like_r,
    "r.txt": lambda frame, path: write_like_r(frame, path, " ", corner=""),
    "r_commas.csv": lambda frame, path: write_like_r(frame, path, ",", corner=""),
    "numpy.txt": lambda frame, path: np.savetxt(path, frame, header="made by a model"),
    "packed.csv.gz": lambda frame, path: name_columns(frame).to_csv(path),
    "frame.parquet": lambda frame, path: name_columns(frame).to_parquet(path),
    "one.npz": lambda frame, path: np.savez(path, frame.to_numpy().squeeze()),
    "one.mat": lambda frame, path: savemat(path, {"x": frame.to_numpy().squeeze()}),
    "tensor.pt": lambda frame, path: torch.save(torch.tensor(frame.to_numpy().squeeze().tolist(), dtype=float), path),
    "dict.pth": lambda frame, path: torch.save({"x": torch.tensor(frame.to_numpy().copy()), "epoch": 3}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_input(cli, samples, ring, pairs, name):
    command_lines = {
        "low.npy": "embedding high.npy low.npy --metrics stress",
        "angle.npy": "reconstruction ring.npy angle.npy",
        "maps/s_1_to_s_0.txt": f"{MAP} {TRUTH} --protocol ulrssm",
        "corr/s_0.vts": f"{MAP} {TRUTH} --protocol ulrssm",
    }
    for reference_file, command_line in command_lines.items():
        WRITERS[name](
            pd.DataFrame(
                np.load(reference_file) if reference_file.endswith("npy") else np.loadtxt(reference_file, int)
            ),
            name,
        )
        assert cli.get_scores(command_line.replace(reference_file, name)) == pytest.approx(
            cli.get_scores(command_line), rel=1e-12
        ), reference_file


def test_rows_are_matched_by_name(cli, samples):
    high, low = (name_columns(pd.DataFrame(values, CELL_NAMES)) for values in samples)
    high.assign(note="fine").to_csv("high.csv")
    low.sort_values("axis 0").to_parquet("low.parquet")
    pd.Series(CELL_TYPES, CELL_NAMES).sort_index().to_csv("kinds.csv")
    np.save("kinds.npy", CELL_TYPES)
    options = "--metrics trustworthiness neighborhood_hit --labels"
    expected = cli.get_scores(f"embedding high.npy low.npy {options} kinds.npy")
    assert cli.get_scores(f"embedding high.csv low.parquet {options} kinds.csv") == pytest.approx(expected)
    table = cli.run(f"embedding high.csv low.npy {options} kinds.csv").stdout
    assert "5 columns (axis 0, axis 1, axis 2, axis 3, axis 4; not note)" in table
    assert "matched by name; low.npy in the file's order" in table
    assert "high.npy has no row names" in cli.get_error(f"embedding high.npy low.parquet {options} kinds.csv")
    low.rename(index={"cell 7": "other"}).to_csv("low.csv")
    assert "such as 'cell 7', are not in the second" in cli.get_error("embedding high.csv low.csv")


def test_repeated_row_name(cli, samples):
    names = [*CELL_NAMES[:-1], "cell 3"]
    high, low = (name_columns(pd.DataFrame(values, names)) for values in samples)
    high.to_csv("high.csv")
    low.to_csv("low.csv")
    assert cli.get_scores("embedding high.csv low.csv") == cli.get_scores("embedding high.npy low.npy")
    low.sort_values("axis 0").to_csv("low.csv")
    assert "the name 'cell 3' repeats" in cli.get_error("embedding high.csv low.csv")


def test_id_names_the_rows_of_a_vector_column(cli, samples):
    for name, values in zip(("high", "low"), samples, strict=True):
        frame = pd.DataFrame({"row_id": 500 - 2 * np.arange(60), "vector": values.tolist()})
        frame.sample(frac=1, random_state=len(name)).to_parquet(f"{name}.parquet", index=False)
    expected = pytest.approx(cli.get_scores("embedding high.npy low.npy"))
    assert cli.get_scores("embedding high.parquet:vector low.parquet:vector") == expected


def test_label_column_is_not_a_coordinate(cli, samples):
    clusters = np.random.default_rng(5).integers(4, size=60)
    np.save("clusters.npy", clusters)
    for name, values in zip(("high", "low"), samples, strict=True):
        name_columns(pd.DataFrame(values)).assign(cluster=clusters).to_csv(f"{name}.csv", index=False)
    np.savetxt("no_header.txt", np.column_stack([clusters, samples[1]]))
    options = "--metrics stress knn_accuracy --labels"
    expected = pytest.approx(cli.get_scores(f"embedding high.npy low.npy {options} clusters.npy"))
    assert cli.get_scores(f"embedding high.csv low.csv {options} low.csv:cluster") == expected
    assert cli.get_scores(f"embedding high.npy no_header.txt:1..3 {options} no_header.txt:1") == expected
    assert "axis 1; not cluster" in cli.run(f"embedding high.npy low.csv {options} low.csv:cluster").stdout


def test_target_column_is_not_a_coordinate(cli, ring):
    name_columns(pd.DataFrame(ring[0])).assign(angle=ring[1]).to_csv("session.csv", index=False)
    expected = pytest.approx(cli.get_scores("reconstruction ring.npy angle.npy"))
    assert cli.get_scores("reconstruction session.csv session.csv:angle") == expected


def test_distance_matrices(cli, samples):
    high, low = (pd.DataFrame(squareform(pdist(values)), CELL_NAMES, CELL_NAMES) for values in samples)
    np.save("high_distances.npy", high.to_numpy(np.float32))
    high.iloc[:, ::-1].to_csv("high.csv")
    low.iloc[::-1, ::-1].to_csv("low.csv")
    assert "--distance precomputed" in cli.get_error("embedding high_distances.npy low.npy")
    assert "--distance-low precomputed" in cli.get_error("embedding high.npy low.csv")
    assert "must be square" in cli.get_error("embedding high.npy low.npy --distance precomputed")
    expected = pytest.approx(cli.get_scores("embedding high.npy low.npy"))
    assert cli.get_scores("embedding high_distances.npy low.npy --distance precomputed --plot a.svg") == expected
    assert cli.get_scores("embedding high.csv low.csv --distance precomputed --distance-low precomputed") == expected
    assert cli.get_scores("embedding high_distances.npy low.npy --distance euclidean") != expected


def test_row_numbers_are_not_names(cli, samples):
    high, low = (name_columns(pd.DataFrame(values)) for values in samples)
    high.set_axis(high.index[::-1]).to_csv("shuffled.csv")  # and then embedded
    low.to_csv("low.csv")
    assert cli.run("embedding shuffled.csv low.csv --json") == cli.run("embedding high.npy low.npy --json")
    high.to_csv("high.csv")
    low.sort_values("axis 0").to_csv("sorted.csv")
    assert "row numbers of sorted.csv are out of order" in cli.get_error("embedding high.csv sorted.csv")
    low.set_axis(low.index[::-1]).to_csv("renumbered.csv")
    assert cli.get_scores("embedding high.npy renumbered.csv --match-rows position") == cli.get_scores(
        "embedding high.npy low.npy"
    )


def test_unselected_id_names_the_rows(cli, ring):
    frame = pd.DataFrame({"frame_id": np.arange(80) * 3, "x": ring[0][:, 0], "y": ring[0][:, 1], "angle": ring[1]})
    frame.to_csv("a.csv", index=False)
    frame.sort_values("x").to_csv("b.csv", index=False)
    expected = cli.get_scores("reconstruction ring.npy angle.npy")
    assert cli.get_scores("reconstruction a.csv:x,y b.csv:angle") == pytest.approx(expected)


LABEL_WRITERS = {
    "bare.txt": lambda path: Path(path).write_text("\n".join(CELL_TYPES)),
    "typed.txt": lambda path: Path(path).write_text(
        "kind\r\n" + "\r\n".join(CELL_TYPES).replace("B cell", "B\xa0cell ", 3)
    ),
    "series.csv": lambda path: pd.Series(CELL_TYPES).to_csv(path, index=False),
    "indexed.csv": lambda path: pd.Series(CELL_TYPES).to_csv(path),
    "names_last.tsv": lambda path: pd.DataFrame({"kind": CELL_TYPES, "cell": CELL_NAMES}).to_csv(
        path, sep="\t", index=False
    ),
    "mixed.csv": lambda path: Path(path).write_text(
        "\n".join(CELL_TYPES).replace("T cell", "1").replace("type 3", "2")
    ),
    "r.txt": lambda path: Path(path).write_text(
        '"x"\n' + "".join(f'"{i + 1}" "{kind}"\n' for i, kind in enumerate(CELL_TYPES))
    ),
    "cells.mat": lambda path: savemat(path, {"kinds": CELL_TYPES.astype(object)}),
    "category.parquet": lambda path: pd.DataFrame({"kind": pd.Categorical(CELL_TYPES)}).to_parquet(path),
}


@pytest.mark.parametrize("name", LABEL_WRITERS)
def test_labels_in_text(cli, samples, name):
    LABEL_WRITERS[name](name)
    expected = functional.neighborhood_hit(samples[1], np.unique(CELL_TYPES, return_inverse=True)[1])
    scores = cli.get_scores(f"embedding high.npy low.npy --metrics neighborhood_hit --labels {name}")
    assert scores == {"neighborhood_hit": pytest.approx(float(expected))}


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"kind": [*CELL_TYPES[:59], None]}, "no label in row 60"),
        ({"kind": CELL_TYPES, "batch": np.arange(60) % 2}, "labels.csv:NAME, among: kind, batch"),
        ({"cell": CELL_NAMES}, "are distinct"),
        ({"depth": np.arange(60) % 2 / 2}, "fractions"),
    ],
)
def test_invalid_labels(cli, samples, columns, cause):
    pd.DataFrame(columns).to_csv("labels.csv")
    assert cause in cli.get_error("embedding high.npy low.npy --labels labels.csv")


def test_single_cell_files(cli, samples):
    high = samples[0].clip(0)
    low = samples[1]
    np.save("high.npy", high)
    np.save("kinds.npy", CELL_TYPES)
    obs = pd.DataFrame({"kind": pd.Categorical(CELL_TYPES)}, CELL_NAMES)
    anndata.AnnData(scipy.sparse.csr_matrix(high), obs, obsm={"X_umap": low}).write_h5ad("cells.h5ad")
    expected = pytest.approx(cli.get_scores("embedding high.npy low.npy --labels kinds.npy"))
    assert (
        cli.get_scores("embedding cells.h5ad:X cells.h5ad:obsm/X_umap --labels cells.h5ad:obs/kind --plot a.png")
        == expected
    )
    name_columns(pd.DataFrame(low, CELL_NAMES))[::-1].to_csv("reversed.csv")
    assert cli.get_scores("embedding cells.h5ad:X reversed.csv --labels cells.h5ad:obs/kind") == expected
    mmwrite("genes.mtx", scipy.sparse.coo_matrix(high.T))
    pd.DataFrame(high.T, columns=CELL_NAMES).to_csv("genes.csv")
    assert "--transpose" in cli.get_error("embedding genes.mtx low.npy")
    assert cli.get_scores("embedding genes.mtx low.npy --transpose --labels kinds.npy") == expected
    assert cli.get_scores("embedding genes.csv reversed.csv --transpose --labels kinds.npy") == expected
    high[4, 3] = np.inf
    scipy.sparse.save_npz("bad.npz", scipy.sparse.csr_matrix(high))
    assert "infinite value in row 5, column 4" in cli.get_error("embedding bad.npz low.npy")


def test_header_that_looks_like_an_index_is_reported(cli, pairs):
    pd.Series(pairs["s_0", "s_1"]["p2p21"]).to_csv("map.csv", index=False)  # its header is "0"
    assert "may be the header that pandas writes" in cli.get_error(f"map shapes/s_0.off shapes/s_1.off map.csv {TRUTH}")
    for side in "ab":
        pd.Series(pairs["s_0", "s_1"][f"corr_{side}"]).to_csv(f"{side}.csv", index=False)
    assert "header that pandas writes" in cli.get_error(f"{MAP} --corr-a a.csv --corr-b b.csv --base 0")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_tensors(cli, samples, pairs, dtype):
    low = torch.tensor(samples[1], requires_grad=True).to(dtype)
    torch.save(low, "low.pt")
    np.save("low.npy", low.detach().double().numpy())
    assert cli.get_scores("embedding high.npy low.pt") == cli.get_scores("embedding high.npy low.npy")
    torch.save(torch.tensor(pairs["s_0", "s_1"]["p2p21"]).to(dtype), "map.pt")
    assert "cannot represent every index" in cli.get_error("map shapes/s_0.off shapes/s_1.off map.pt")


class TouchesFileWhenUnpickled:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_no_code_in_a_file_is_run(cli, samples):
    torch.save(TouchesFileWhenUnpickled(), "object.pt")
    np.save("object.npy", np.array([TouchesFileWhenUnpickled()]))
    assert "objects other than tensors" in cli.get_error("embedding high.npy object.pt")
    assert "Cannot read object.npy" in cli.get_error("embedding high.npy object.npy")
    assert not Path("mark").exists()


@pytest.mark.parametrize(
    "name", ["a.pt", "a.npz", "a.npy", "a.mat", "a.csv", "a.csv.gz", "a.h5ad", "a.parquet", "a.mtx"]
)
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04\xff" * 40, b"hello\n"])
def test_corrupt_files(cli, samples, name, content):
    Path(name).write_bytes(content)
    assert f"Cannot read {name}" in cli.get_error(f"embedding high.npy {name}")
