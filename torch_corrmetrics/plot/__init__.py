"""Plots of maps, embeddings and reconstructions. They need the `plot` extra.

Each plot is drawn on `ax`, or on a new pyplot figure, and returns the figure and the axes, as `Metric.plot` does.
"""

from torch_corrmetrics.plot.curves import pck_curves, rnx_curves
from torch_corrmetrics.plot.embeddings import point_scores, point_trustworthiness, shepard_diagram
from torch_corrmetrics.plot.export import export_texture_transfer
from torch_corrmetrics.plot.maps import color_transfer, compare_maps, mesh_error, texture_transfer
from torch_corrmetrics.plot.recordings import decoded_angle, decoded_position

__all__ = [
    "color_transfer",
    "compare_maps",
    "decoded_angle",
    "decoded_position",
    "export_texture_transfer",
    "mesh_error",
    "pck_curves",
    "point_scores",
    "point_trustworthiness",
    "rnx_curves",
    "shepard_diagram",
    "texture_transfer",
]
