"""The values of the family's options. This imports nothing heavy, so that the command's `--help` can list them."""

from typing import Literal

# Plain assignments, because Typer cannot read a `type` alias.
Average = Literal["pair", "point", "none"]
Distance = Literal["geodesic", "euclidean"]
MapSource = Literal["features", "fmap", "fmap_adjoint"]
Missing = Literal["penalize", "ignore", "error"]
Normalize = Literal["diameter", "sqrt_area", "given", None]
ProtocolName = Literal["default", "geomfum", "ulrssm", "diffusionnet", "dpc", "echomatch"]
Symmetry = Literal["point", "pair"]
