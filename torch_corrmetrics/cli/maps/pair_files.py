"""The files of one shape pair."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from torch_corrmetrics.cli.maps.array_sources import ArraySource

type Sources = Mapping[str, ArraySource]

IDENTITY = ArraySource("identity")  # in place of a file for `corr_a`: row i is vertex i of A
TRUTH_INDEX_INPUTS = ("corr_a", "corr_b", "corr_a_sym")
MASK_INPUTS = ("mask_a", "mask_b")
OVERLAP_INPUTS = ("overlap_ab", "overlap_ba")
INPUTS_ON_B = ("corr_b", "mask_b", "overlap_ba", "feat_b", "evecs_b", "evals_b", "reverse_map")


class PairFiles(NamedTuple):
    """The shapes, the ground truth and the predictions of one pair.

    Sources are keyed by the names that `update` takes, except for three: "map" and "reverse_map" are in any form, and
    "cross_category" selects the rows of `corr_b` that correspond to those of `corr_a`.
    """

    shape_a: Path
    shape_b: Path
    truth: Sources
    predictions: Mapping[str, Sources]  # by method
    category: str = ""
    labels: tuple[str, str] = ("", "")  # of A and B, in the output of `--csv`

    def list_files(self) -> list[str | Path]:
        """Return everything that is read, as `FILE` or `FILE:KEY`."""
        sources = [source for sources in (self.truth, *self.predictions.values()) for source in sources.values()]
        return [self.shape_a, self.shape_b, *(source.name for source in sources if source is not IDENTITY)]

    def get_shape_path(self, input_name: str) -> Path:
        """Return the shape that an input indexes, or is defined on."""
        return self.shape_b if input_name in INPUTS_ON_B else self.shape_a

    def get_prediction_name(self, method: str) -> str:
        """Return the file that identifies a method's prediction in messages."""
        sources = self.predictions[method]
        return (sources.get("map") or sources["feat_b"]).name
