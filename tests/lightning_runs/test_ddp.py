"""Scripts that Lightning launches under DDP log the single-process values."""

import json

import numpy as np
import pytest
import torch

from examples import lightning_validation as example
from tests.processes import run_python
from torch_corrmetrics import functional as F


def test_the_main_example():
    lines = run_python("examples/lightning_validation.py").splitlines()
    logged = {line.split()[0].removeprefix("val/"): float(line.split()[1]) for line in lines if line.startswith("val/")}

    model = example.Model()
    pairs = example.create_shape_pairs()
    samples = {"x_high": example.load_digit_images(), "x_low": model.encoder(example.load_digit_images())}
    feat_a = model.compute_features([pair["a"] for pair in pairs])
    feat_b = model.compute_features([pair["b"] for pair in pairs])
    truth = {"shape_a": [pair["a"] for pair in pairs], "corr_a": "identity"}
    expected_scores = {
        "trustworthiness": F.trustworthiness(**samples),
        "knn_preservation": F.knn_preservation(**samples),
        "continuity": F.continuity(**samples),
        "geodesic_error": F.geodesic_error(F.nearest_map(feat_a, feat_b), **truth),
        "pck_auc": F.pck_auc(F.nearest_map(feat_a, feat_b), **truth),
        "soft_geodesic_error": F.soft_geodesic_error(feat_a=feat_a, feat_b=feat_b, **truth),
    }
    assert f"Scores over {torch.cuda.device_count() or 2} ranks:" in lines
    assert logged == pytest.approx({name: value.item() for name, value in expected_scores.items()}, abs=2e-6)


def test_real_data_on_three_ranks(data_dir, expected):
    logged = json.loads(run_python("-m", "tests.lightning_runs.real_data", str(data_dir)).splitlines()[-1])
    for key in ("geodesic_error", "pck_auc"):
        call = f'CorrespondenceEvaluator.from_protocol("ulrssm").compute()["{key}"]'
        assert logged[key] == expected["faust_all_400_pairs"][call]
    mnist = np.load(data_dir / "mnist.npz")
    for key, score in F.evaluate_embedding(mnist["x_high"], mnist["x_low"]).items():
        assert logged[key] == pytest.approx(score.item(), abs=1e-7)  # Lightning logs float32
