"""A job that uses the main CPU kernels. It prints its scores and the kernels that it used."""

import json
import sys

import numpy as np
from numba.core import event

from benchmarks.data import make_curved_manifold
from benchmarks.meshes import make_torus
from torch_corrmetrics import functional as F


def compute_scores():
    x_high, x_low = make_curved_manifold(3000, 20)
    truth = np.arange(60 * 50)
    return {
        **F.evaluate_embedding(x_high, x_low, backend="cpu"),
        "stress": F.stress(x_high, x_low, backend="cpu"),
        "shepard_correlation": F.shepard_correlation(x_high, x_low, backend="cpu"),
        "geodesic_error": F.geodesic_error(np.roll(truth, 52), corr_a=truth, shape_a=make_torus(60, 50), backend="cpu"),
    }


if __name__ == "__main__":
    with event.install_recorder("numba:compile") as compiles:
        values = {name: score.item() for name, score in compute_scores().items()}
    operations = ("all_pairs", "paths", "neighbors")
    kernels = [name for name in operations if f"torch_corrmetrics._engine.{name}.cpu" in sys.modules]
    print(json.dumps({"scores": values, "kernels": kernels, "compiled": bool(compiles.buffer)}))
