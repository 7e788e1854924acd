"""The behavior of the base class that a single metric is enough to test."""

import io
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
import torchmetrics
from torchmetrics import MetricCollection
from torchmetrics.wrappers import BootStrapper, MetricTracker, Running

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from benchmarks.meshes import make_sphere
from tests.common.helpers import assert_same, use_deterministic_mode
from torch_corrmetrics import functional as F
from torch_corrmetrics._engine import context
from torch_corrmetrics._engine.neighbors import numpy_backend
from torch_corrmetrics._extras import import_optional

X_HIGH, X_LOW = make_curved_manifold(90, 6)
SCORE = F.trustworthiness(X_HIGH, X_LOW)


def test_import_and_a_small_computation_are_silent_and_load_no_compiler():
    script = (
        "import sys, torch, torch_corrmetrics as tcm\n"
        "x = torch.randn(1000, 50)\n"
        "tcm.functional.evaluate_embedding(x, x[:, :2], [tcm.ManifoldPreservationScore(), tcm.Stress()])\n"
        "assert not {'numba', 'triton', 'pykeops', 'torch._dynamo'} & set(sys.modules)\n"
        "assert not torch.cuda.is_initialized()"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout + process.stderr == ""


def test_a_collection_keeps_metrics_apart_whose_first_batches_agree():
    distances = (torch.arange(11.0)[:, None] - torch.arange(11.0)).abs()
    truth = torch.arange(11)
    collection = MetricCollection({"tight": tcm.PCK(threshold=0.05), "loose": tcm.PCK(threshold=0.15)})
    for p2p21 in (truth, (truth - 1).abs()):
        collection.update(p2p21=p2p21, corr_a=truth, dist_a=distances)
    assert collection.compute() == {"tight": 0.5, "loose": 1.0}


def test_a_collection_routes_keywords_among_libraries():
    labels = (X_LOW[:, 0] > 0).long()
    members = [tcm.Trustworthiness(), tcm.NeighborhoodHit(), torchmetrics.MeanSquaredError()]
    scores = MetricCollection(members)(x_high=X_HIGH, x_low=X_LOW, labels=labels, preds=X_LOW, target=X_LOW + 2)
    assert scores == {
        "Trustworthiness": SCORE,
        "NeighborhoodHit": F.neighborhood_hit(X_LOW, labels),
        "MeanSquaredError": 4,
    }


def test_torchmetrics_wrappers():
    running = Running(tcm.Trustworthiness(), window=2)
    tracker = MetricTracker(tcm.Trustworthiness())
    tracker.increment()
    for rows in torch.arange(90).split(30):
        running.update(X_HIGH[rows], X_LOW[rows])
        tracker.update(X_HIGH[rows], X_LOW[rows])
    assert running.compute() == pytest.approx(F.trustworthiness(X_HIGH[30:], X_LOW[30:]).item())
    assert tracker.compute() == SCORE
    assert (tcm.Trustworthiness() + tcm.Continuity())(X_HIGH, X_LOW) == SCORE + F.continuity(X_HIGH, X_LOW)


def test_bootstrapping_is_refused_for_samples_but_not_for_pairs():
    for metric in (tcm.Trustworthiness(), tcm.DecodingAccuracy(), 1 - tcm.Continuity()):
        with pytest.raises(TypeError, match="BootStrapper repeats rows"):
            BootStrapper(metric)
    bootstrapped = BootStrapper(tcm.CoverageCount(), sampling_strategy="multinomial")
    bootstrapped.update(p2p21=torch.tensor([[0, 0]] * 3), dist_a=(1 - torch.eye(2)).expand(3, 2, 2))
    assert bootstrapped.compute() == {"mean": 0.5, "std": 0}


@pytest.mark.parametrize("has_index", [False, True])
def test_an_unvalidated_update_never_reads_from_the_device(has_index):
    """A tensor on the meta device has no values, so any read raises."""
    metric = tcm.EmbeddingEvaluator(validate_args=False).to("meta")
    for rows in torch.arange(90).split(30):
        metric.update(X_HIGH[rows].to("meta"), X_LOW[rows].to("meta"), rows.to("meta") if has_index else None)
    assert metric.update_count == 3


def test_a_tracker_finds_the_best_step_of_each_key_of_an_evaluator():
    evaluator = tcm.EmbeddingEvaluator({"t@0.5": tcm.Trustworthiness(), "stress": tcm.Stress()}, prefix="val/")
    tracker = MetricTracker(MetricCollection([evaluator.as_collection(), tcm.Continuity()]))
    candidates = (X_HIGH[:, :1], 100 * X_HIGH, X_HIGH + 0.1 * X_HIGH.flip(0))
    for candidate in candidates:
        tracker.increment()
        tracker.update(x_high=X_HIGH[:40], x_low=candidate[:40])
        batch_scores = tracker(x_high=X_HIGH[40:], x_low=candidate[40:])
        assert batch_scores["val/stress"] == F.stress(X_HIGH[40:], candidate[40:])
    scores, steps = tracker.best_metric(return_step=True)
    assert steps == {"val/t@0_5": 1, "val/stress": 2, "Continuity": 1}
    assert scores["val/stress"] == F.stress(X_HIGH, candidates[2])
    with pytest.raises(TypeError, match="does not return a dict"):
        tcm.Stress().as_collection()


def test_a_composition_updates_each_operand_once():
    t = tcm.Trustworthiness()
    c = tcm.Continuity()
    mean = torchmetrics.MeanMetric()
    harmonic = 2 * t * c / (t + c)
    expected = 2 / (1 / SCORE + 1 / F.continuity(X_HIGH, X_LOW))
    harmonic.update(X_HIGH[:40], X_LOW[:40])
    assert harmonic(X_HIGH[40:], X_LOW[40:]) == pytest.approx(
        2 / (1 / t.clone()(X_HIGH[40:], X_LOW[40:]) + 1 / c.clone()(X_HIGH[40:], X_LOW[40:]))
    )
    assert harmonic.compute() == pytest.approx(expected)
    evaluator = tcm.EmbeddingEvaluator()
    mixed = mean * evaluator["trustworthiness"] - abs(-evaluator["trustworthiness"])
    assert mixed(x_high=X_HIGH, x_low=X_LOW, value=3.0) == pytest.approx(2 * SCORE)
    assert mixed.clone().compute() == pytest.approx(2 * SCORE)
    mixed.reset()
    with pytest.raises(ValueError, match="add each batch more than once"):
        (mean * evaluator / (mean + evaluator)).update(x_high=X_HIGH, x_low=X_LOW, value=3.0)
    assert not evaluator.update_count


def test_logged_views_share_one_computation():
    class Counted(tcm.Trustworthiness):
        def score(self, samples):
            calls.append(samples.n)
            return super().score(samples)

    calls = []
    original = tcm.EmbeddingEvaluator({"t": Counted(), "c": tcm.Continuity()}, prefix="train/")
    evaluator = original.clone(prefix="val/")
    views = evaluator.items()
    for rows in torch.arange(90).split(45):
        evaluator.update(X_HIGH[rows], X_LOW[rows])
        scores = {name: view.compute() for name, view in views}
    assert scores == {"val/t": SCORE, "val/c": F.continuity(X_HIGH, X_LOW)}
    assert calls == [45, 90]
    assert [name for name, _ in original.items()] == ["train/t", "train/c"]
    assert not original.update_count


@pytest.mark.parametrize("name", ["indx", "Index", "xlow", "label"])
def test_a_collection_refuses_a_misspelled_keyword(name):
    collection = MetricCollection([tcm.EmbeddingEvaluator()])
    with pytest.raises(TypeError, match=f"unknown keyword `{name}`"):
        collection.update(x_high=X_HIGH, **{"x_low": X_LOW} if name != "xlow" else {}, **{name: X_LOW})
    collection.update(x_high=X_HIGH, x_low=X_LOW, indexes=X_LOW, preds=X_LOW)  # those of other libraries' metrics
    assert collection.compute()["trustworthiness"] == SCORE


def test_data_frames_must_list_their_rows_in_the_same_order():
    pd = pytest.importorskip("pandas")
    names = [f"cell {i}" for i in range(90)]
    high = pd.DataFrame(X_HIGH.numpy(), index=names)
    low = pd.DataFrame(X_LOW.numpy(), index=names)
    for call in (
        lambda: F.trustworthiness(high, low.sort_index()),
        lambda: F.trustworthiness(high[:-1], low[1:]),
        lambda: F.neighborhood_hit(low, (low[0] > 0).sort_values()),
        lambda: F.reconstruction_error(low, low[0][::-1]),
    ):
        with pytest.raises(ValueError, match="list their rows in different orders"):
            call()
    shuffled = pd.DataFrame(X_HIGH.numpy()).sample(frac=1, random_state=0)
    assert F.trustworthiness(high, low) == F.trustworthiness(high, low.reset_index(drop=True)) == SCORE
    assert F.trustworthiness(shuffled, pd.DataFrame(X_LOW.numpy()[shuffled.index])) == pytest.approx(SCORE.item())


def test_repeated_row_names_do_not_disable_the_order_check():
    pd = pytest.importorskip("pandas")
    names = [f"cell {i}" for i in range(89)] + ["cell 7"]
    high = pd.DataFrame(X_HIGH.numpy(), index=names)
    low = pd.DataFrame(X_LOW.numpy(), index=names)
    assert F.trustworthiness(high, low) == F.trustworthiness(high, low.reset_index(drop=True)) == SCORE
    with pytest.raises(ValueError, match=r"different orders.*'cell 7' repeats"):
        F.trustworthiness(high, low[::-1])
    classes = np.arange(90) % 3  # few distinct values are no names
    assert F.trustworthiness(high.set_axis(classes), low.set_axis(classes[::-1])) == SCORE


def test_a_compute_group_stores_each_batch_once():
    collection = MetricCollection({"t": tcm.Trustworthiness(), "c": tcm.Continuity()}, compute_groups=[["t", "c"]])
    collection.update(X_HIGH[:30], X_LOW[:30])
    collection(X_HIGH[30:60], X_LOW[30:60])
    collection.update(X_HIGH[60:], X_LOW[60:])
    assert collection.compute() == {"t": SCORE, "c": F.continuity(X_HIGH, X_LOW)}


def test_an_anndata_is_refused_with_advice():
    cells = pytest.importorskip("anndata").AnnData(X_HIGH.numpy())
    with pytest.raises(TypeError, match=r"is an AnnData. Pass its `\.X`"):
        F.trustworthiness(cells, X_LOW)


def test_forward_never_touches_earlier_batches():
    metric = tcm.Trustworthiness()
    metric(X_HIGH[:30], X_LOW[:30])
    stored = metric.x_high
    first = stored[0]
    metric(X_HIGH[30:], X_LOW[30:])
    assert metric.x_high is stored
    assert stored[0] is first


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failure_while_scoring_loses_nothing(failure, monkeypatch):
    def fail(*args):
        raise failure

    metric = tcm.Trustworthiness()
    metric.update(X_HIGH[:30], X_LOW[:30])
    with monkeypatch.context() as patch:
        patch.setattr(numpy_backend, "search_neighbors", fail)
        for call in (lambda: metric(X_HIGH[30:], X_LOW[30:]), metric.compute):
            with pytest.raises(failure):
                call()
    assert metric.compute() == SCORE


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def test_threads_run_concurrently_and_process_each_block_once(two_threads):
    barrier = threading.Barrier(2, timeout=60)
    done = []

    def process_block(block):
        if block.start < 2:
            barrier.wait()
        done.append(block.start)

    context.ExecutionContext().run_parallel(process_block, slice(0, 100), 1, "work")
    assert sorted(done) == list(range(100))


def test_an_interrupt_stops_the_threads_promptly(two_threads):
    started = []

    def process_block(block):
        started.append(block.start)
        if block.start == 3:
            raise KeyboardInterrupt
        torch.randn(300, 300).svd()

    with pytest.raises(KeyboardInterrupt):
        context.ExecutionContext().run_parallel(process_block, slice(0, 1000), 1, "work")
    assert len(started) < 500


def test_batches_of_different_dtypes_keep_their_values():
    large = torch.arange(45 * 2).reshape(45, 2) ** 2 + 2**30
    metric = tcm.Trustworthiness()
    metric.update(X_HIGH[:45], large)
    metric.update(X_HIGH[45:], X_LOW[45:].half())
    assert metric.compute() == F.trustworthiness(X_HIGH, torch.cat([large.double(), X_LOW[45:].half().double()]))


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "uint32", "uint64", "int8", "float16", ">f8", "longdouble"]
)
def test_any_real_dtype(dtype):
    x = (X_HIGH.numpy() * 20).round().clip(0).astype(dtype)
    assert F.trustworthiness(x, X_LOW.tolist()) == F.trustworthiness(x.astype(np.float64), X_LOW)


def test_a_computation_that_cannot_fit_is_refused_with_its_size():
    x = torch.arange(2_000_000.0)
    with pytest.raises(MemoryError, match=r"would need [\d,.]+ GiB.*n_queries"):
        F.trustworthiness(x, x, k=1_000_000, index=x)


def test_a_missing_extra_is_named():
    with pytest.raises(ModuleNotFoundError, match="'mesh' extra"):
        import_optional("not_installed_anywhere", "mesh")


@pytest.mark.parametrize(
    ("terminal", "progress", "rank", "shown"),
    [(True, True, "0", True), (False, True, "0", False), (True, False, "0", False), (True, True, "1", False)],
)
def test_progress_bar(terminal, progress, rank, shown, monkeypatch):
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(context, "PROGRESS_DELAY_SECONDS", -1)
    monkeypatch.setenv("RANK", rank)
    F.trustworthiness(*make_curved_manifold(1500, 6), backend="torch", progress=progress)
    assert ("neighbo" in stderr.getvalue()) == shown


def test_large_inputs_in_deterministic_mode(device):
    x, z = make_curved_manifold(4500, 20, device)
    evaluator = tcm.EmbeddingEvaluator(
        [tcm.ManifoldPreservationScore(), tcm.ShepardCorrelation(), tcm.RNXAUC(20)], max_samples=4300
    )
    shape = tuple(torch.as_tensor(array, device=device) for array in make_sphere(3000))
    pair = {"p2p21": torch.arange(3000, device=device).flip(0), "corr_a": torch.arange(3000), "shape_a": shape}
    with use_deterministic_mode():
        scores = evaluator.to(device)(x, z) | F.evaluate_correspondence(pair, shape_b=shape)
    assert_same(scores, evaluator(x, z) | F.evaluate_correspondence(pair, shape_b=shape))
