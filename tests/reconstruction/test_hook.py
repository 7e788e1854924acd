"""A user's own metric."""

import numpy as np
import pytest

import torch_corrmetrics as tcm
from tests.reconstruction.reference import make_noisy_map, make_noisy_ring, to_floats
from torch_corrmetrics import functional as F


class Errors(tcm.ReconstructionMetric):
    result_keys = {"mean": False, "rows": None}  # noqa: RUF012

    def score(self, recording):
        fit = recording.align(allow_reflection=False)
        fit.check_varies()
        return {"mean": fit.errors().mean(), "rows": len(recording.target)}


def test_custom_metric_receives_radians_without_gaps():
    points, target = make_noisy_ring()
    target[5] = np.nan
    expected = F.reconstruction_error(points, target, nan_policy="omit", allow_reflection=False, key="error").item()
    metric = Errors(nan_policy="omit", unit="degrees")
    assert to_floats(metric(points, np.degrees(target))) == pytest.approx({"mean": expected, "rows": 199})


def test_custom_metric_takes_positions_and_a_key():
    metric = Errors("spatial", key="mean")
    assert metric.higher_is_better is False
    expected = F.reconstruction_error(*make_noisy_map(), manifold="spatial", allow_reflection=False, key="error")
    assert metric(*make_noisy_map()) == expected


def test_custom_metric_can_be_undefined():
    with pytest.warns(tcm.UndefinedMetricWarning, match="embedding is constant"):
        assert all(value.isnan() for value in Errors()(np.ones(200), make_noisy_ring()[1]).values())
