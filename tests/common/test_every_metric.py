"""The properties that every metric has in a single process."""

import copy
import inspect
import io
import pickle

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from torchmetrics import MetricCollection
from torchmetrics.wrappers import Running

import torch_corrmetrics
from tests.common.helpers import (
    CASES,
    assert_same,
    every_case,
    get_leaves,
    get_reference_score,
    map_tensors,
    record_warnings,
    split_in_halves,
    use_deterministic_mode,
)
from torch_corrmetrics._engine.dispatch import ignore_startup_time
from torch_corrmetrics._exports import to_snake_case
from torch_corrmetrics._metric import functional
from torch_corrmetrics._metric.base import TableMetric

every_class = pytest.mark.parametrize("case", {case.metric: case for case in CASES}.values(), ids=str)
VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def call_with(function, arguments):
    """Pass each of the `arguments` by keyword, unless it is positional-only."""
    parameters = inspect.signature(function).parameters
    positional = [name for name, parameter in parameters.items() if parameter.kind == parameter.POSITIONAL_ONLY]
    keywords = {name: value for name, value in arguments.items() if name not in positional}
    return function(*(arguments[name] for name in positional), **keywords)


def test_the_registry_is_complete():
    exported = {getattr(torch_corrmetrics, name) for name in torch_corrmetrics.__all__ if name[0].isupper()}
    metrics = {cls for cls in exported if issubclass(cls, TableMetric) and not cls.__name__.endswith("Metric")}
    assert metrics - {case.metric for case in CASES} == set()


@every_case
def test_function_equals_class(case, device):
    batch = map_tensors(lambda tensor: tensor.to(device), case.batch())
    metric = case.build().to(device)
    metric.update(**batch)
    for result in (metric.compute(), case.function(**batch, **case.options)):
        assert_same(result, get_reference_score(case))
        assert all(leaf.device == device and not leaf.requires_grad for leaf in get_leaves(result))
        assert all(
            leaf.dtype == torch.float64 for leaf in get_leaves(result) if leaf.ndim == 0 or leaf.is_floating_point()
        )


@every_case
def test_class_attributes_and_function_name(case):
    assert case.metric.is_differentiable is False
    assert case.metric.full_state_update is False
    if case.metric.__module__.startswith("torch_corrmetrics") and not case.metric.__name__.endswith("Evaluator"):
        assert getattr(torch_corrmetrics.functional, to_snake_case(case.metric.__name__)) is case.function


@every_class
def test_a_function_forwards_each_parameter(case, monkeypatch):
    forwarded = {}

    class Recorder:
        def __init__(self, metric_class, options, device):
            assert metric_class is case.metric
            forwarded.update(options)

        def _convert_indexed_batch(self, inputs):
            forwarded.update(inputs)
            raise StopIteration

    monkeypatch.setattr(functional, "get_stateless_metric", Recorder)
    parameters = inspect.signature(case.function).parameters
    names = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
    arguments = {name: object() for name in (*names, "backend", "index")}
    with pytest.raises(StopIteration):
        call_with(case.function, arguments)
    assert {name: forwarded.get(name) for name in arguments} == arguments

    for name, parameter in inspect.signature(case.metric).parameters.items():
        if name in names:
            assert parameters[name].default == parameter.default, name


@every_class
def test_update_forwards_each_parameter(case):
    metric = case.build()
    forwarded = {}
    metric._store_batch = forwarded.update
    parameters = inspect.signature(metric.update).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind not in VARIADIC_KINDS]
    arguments = {name: object() for name in (*names, "index")}
    call_with(metric.update, arguments)
    assert {name: forwarded.get(name) for name in arguments} == arguments


@every_case
def test_a_worse_prediction_moves_each_score_in_its_declared_direction(case):
    def get_scores_by_key(result):
        return result if isinstance(result, dict) else {None: result[-1] if metric.is_curve else result}

    metric = case.build()
    good = get_scores_by_key(get_reference_score(case))
    bad = get_scores_by_key(case.function(**case.worse(case.batch()), **case.options))
    directions = {key: (metric if key is None else case.build(key=key)).higher_is_better for key in good}
    gains = {key: (good[key] - bad[key]).nanmean().item() for key in good if directions[key] is not None}
    has_improved = {key: gain > 0 for key, gain in gains.items() if gain}
    assert has_improved or set(directions.values()) == {None}
    assert has_improved == {key: directions[key] for key in has_improved}


# `CircularStructure` takes angles and distances from the same points, so one noise would break their ties identically.
SAMPLE_CASES = [case for case in CASES if case.metric._rows_are_samples and case.metric.__name__ != "CircularStructure"]


@pytest.mark.parametrize("case", [case for case in SAMPLE_CASES if case.has_noise_limit], ids=str)
def test_heavy_ties_are_broken_as_by_slight_noise(case):
    """The inputs are unrelated, take few values, and are sorted, as in a dataset that is grouped by class."""
    row_count = 2001
    generator = torch.Generator().manual_seed(0)
    tied = {}
    noisy = {}
    for name, column in case.rows.items():
        values = torch.randn(7, *column.shape[1:], generator=generator, dtype=torch.float64)
        value_indices = torch.randint(7, (row_count,), generator=generator)
        value_indices = value_indices if tied else value_indices.sort().values
        if column.dtype == torch.bool:
            value_indices = value_indices > 2
        tied[name] = values[value_indices] if column.is_floating_point() else value_indices
        noise = 1e-4 * torch.randn(tied[name].shape, generator=generator, dtype=torch.float64)
        noisy[name] = tied[name] + noise if column.is_floating_point() else value_indices
    for index in (None, torch.arange(row_count)):
        with ignore_startup_time():  # the kernels are several times faster on heavy ties
            results = [case.function(**inputs, **case.options, index=index) for inputs in (tied, noisy)]
        means = [[leaf.double().nanmean() for leaf in get_leaves(result)] for result in results]
        torch.testing.assert_close(*means, rtol=0.01, atol=0.07, equal_nan=True)


@every_case
def test_any_batching(case):
    row_count = len(case)
    in_order = case.build()
    shuffled = case.build()
    for ids in torch.arange(row_count).split([1, 2, row_count - 3]):
        in_order.update(**case.batch(ids.tolist()))
    for ids in torch.randperm(row_count, generator=torch.Generator().manual_seed(0)).split([row_count - 3, 1, 2]):
        shuffled.update(**case.batch(ids.tolist()), index=ids)
    assert_same(in_order.compute(), get_reference_score(case))
    assert_same(shuffled.compute(), get_reference_score(case))


@every_case
def test_numpy_inputs(case):
    def to_read_only_strided(tensor):
        array = np.flip(np.flip(tensor.numpy()).copy())
        array.flags.writeable = False
        return array

    with record_warnings() as caught:
        assert_same(
            case.function(**map_tensors(to_read_only_strided, case.batch()), **case.options), get_reference_score(case)
        )
    assert not caught


@every_case
def test_forward_returns_the_batch_and_keeps_everything(case):
    metric = case.build()
    for ids in split_in_halves(case):
        assert_same(metric(**case.batch(ids)), case.function(**case.batch(ids), **case.options))
    assert_same(metric.compute(), get_reference_score(case))


@every_case
def test_reset_and_no_data(case):
    metric = case.build()
    metric.update(**case.batch(split_in_halves(case)[0]), index=list(split_in_halves(case)[0]))
    metric.reset()
    with record_warnings() as caught:
        empty = metric.compute()
    assert ["no data" in str(warning.message) for warning in caught] == [True]
    assert all(leaf.isnan().all() for leaf in get_leaves(empty)[isinstance(empty, tuple) :])
    metric.update(**case.batch())
    assert_same(metric.compute(), get_reference_score(case))


@every_case
def test_pickle_copy_state_dict_and_merge(case):
    first, second = split_in_halves(case)
    metric = case.build()
    assert not metric.state_dict()
    metric.persistent(True)
    metric.update(**case.batch(first))
    checkpoint = io.BytesIO()
    torch.save(metric.state_dict(), checkpoint)
    loaded = case.build()
    merged = case.build()
    loaded(**case.batch(second))  # loading replaces this, and no stale result survives
    loaded.compute()
    loaded.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    merged.merge_state(metric)
    for restored in (pickle.loads(pickle.dumps(metric)), copy.deepcopy(metric), loaded, merged, metric):
        restored.update(**case.batch(second))
        assert_same(restored.compute(), get_reference_score(case))


@every_case
def test_in_a_collection(case):
    first, second = split_in_halves(case)
    metric = case.build()
    collection = MetricCollection({"a": metric, "b": metric.clone(), "c": case.build()})
    collection.update(**case.batch(first))
    collection(**case.batch(second))
    with pytest.raises(TypeError, match="indx"):
        collection.update(**case.batch(first), indx=list(first))
    for member in collection.values():
        assert_same(member.compute(), get_reference_score(case))


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_and_autocast(case, dtype, device):
    def cast(batch, function):
        return {name: map_tensors(function, value) if name in case.half else value for name, value in batch.items()}

    metric = case.build().to(device)
    module = torch.nn.ModuleList([metric])
    with torch.autocast(device.type, dtype=dtype), torch.inference_mode():
        for ids in split_in_halves(case):
            metric.update(**cast(case.batch(ids), lambda tensor: tensor.to(device, dtype)))
            module.to(dtype).half()
        result = metric.compute()
    exact = cast(case.batch(), lambda tensor: tensor.to(dtype).double())
    assert_same(result, case.function(**exact, **case.options), 1e-7)


@every_case
def test_state_is_detached_from_inputs_and_results(case):
    metric = case.build()
    batch = map_tensors(torch.clone, case.batch())
    map_tensors(lambda tensor: tensor.requires_grad_(tensor.is_floating_point()), batch)
    metric.update(**batch)
    map_tensors(lambda tensor: tensor.detach().zero_(), batch)
    for leaf in get_leaves(metric.compute()):
        leaf.zero_()
    assert not any(part.requires_grad for parts in metric.metric_state.values() for part in parts)
    assert_same(metric.compute(), get_reference_score(case))


@every_case
def test_bad_input_leaves_the_state(case):
    first, second = split_in_halves(case)
    metric = case.build()
    metric.update(**case.batch(first))
    good = case.batch(second)
    for bad in (case.spoil(case.batch(second)), {**good, "index": list(second)}, {**good, "no_such_input": 1}):
        for call in (metric.update, metric):
            with pytest.raises((ValueError, TypeError)):
                call(**bad)
    assert metric.update_count == 1
    metric.update(**good)
    assert_same(metric.compute(), get_reference_score(case))


@every_case
def test_unknown_option(case):
    with pytest.raises((ValueError, TypeError), match="no_such_option"):
        case.build(no_such_option=1)
    with pytest.raises((ValueError, TypeError), match="no_such_option"):
        case.function(**case.batch(), **case.options, no_such_option=1)


@every_case
def test_an_id_seen_twice(case):
    metric = case.build()
    for _ in range(2):
        metric.update(**case.batch(), index=torch.arange(len(case)))
    with pytest.raises(ValueError, match=r"twice.*reset\(\)"):
        metric.compute()


@every_case
def test_deterministic_mode(case, device):
    batch = map_tensors(lambda tensor: tensor.to(device), case.batch())
    with use_deterministic_mode():
        assert_same(case.function(**batch, **case.options), get_reference_score(case))


@every_case
def test_default_device_and_dtype_have_no_effect(case):
    metric = case.build()
    batch = case.batch()
    expected = get_reference_score(case)
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            metric.update(**batch)
            results = [metric.compute(), case.function(**batch, **case.options)]
    finally:
        torch.set_default_dtype(torch.float32)
    for result in results:
        assert_same(result, expected)


@every_case
def test_a_checkpoint_of_running_loads(case):
    saved = Running(case.build(), window=2)
    restored = Running(case.build(), window=2)
    saved.persistent(True)
    for ids in 2 * split_in_halves(case):
        saved.update(**case.batch(ids))
    restored.load_state_dict(saved.state_dict())
    assert_same(restored.compute(), get_reference_score(case))


@every_case
def test_the_keys_of_a_dict_can_be_logged(case):
    metric = case.build(prefix="val/", postfix="@1")
    expected = get_reference_score(case)
    if not isinstance(expected, dict):
        with pytest.raises(TypeError, match="does not return a dict"):
            metric.items()
        return
    views = None
    for ids in split_in_halves(case):
        batch_scores = metric(**case.batch(ids))
        views = views or dict(metric.items())
        assert_same({name: view._forward_cache for name, view in views.items()}, batch_scores)
        scores = {name: view.compute() for name, view in views.items()}
    assert_same(scores, {f"val/{key}@1": value for key, value in expected.items()})
    assert {id(view) for view in views.values()} <= set(map(id, metric.modules()))
    next(iter(views.values())).reset()
    assert not any(metric.metric_state.values())


@every_class
def test_plot(case):
    metric = case.build()
    metric.update(**case.batch())
    figure, ax = metric.plot()
    assert any(subplot.has_data() for subplot in np.ravel(ax))
    pyplot.close(figure)


@every_case
@pytest.mark.cuda
def test_devices(case):
    with pytest.raises(ValueError, match=r"\.to\(device\)"):
        case.build().update(**map_tensors(lambda tensor: tensor.cuda(), case.batch()))
    first, second = split_in_halves(case)
    metric = case.build()
    metric.update(**case.batch(first))
    metric.to("cuda").update(**case.batch(second))
    assert_same(metric.compute(), get_reference_score(case))
