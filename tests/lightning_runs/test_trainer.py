"""Under every Trainer setting, a metric of each family logs the score of the samples that it received."""

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import torch_corrmetrics as tcm
from benchmarks.data import make_curved_manifold
from examples.lightning_validation import create_wavy_sheet
from torch_corrmetrics import functional as F

SAMPLE_COUNT = 61
# Values that every half-precision format holds, so that no precision setting changes the inputs.
X_HIGH, X_LOW = (points.mul(16).round().clamp(-120, 120) / 16 for points in make_curved_manifold(SAMPLE_COUNT, 8))
SHEET = create_wavy_sheet(0.0, side=5)
TRUTH = torch.arange(25)
MAPS = torch.randint(25, (SAMPLE_COUNT, 25), generator=torch.Generator().manual_seed(0))
ITEMS = [{"x": X_HIGH[i], "z": X_LOW[i], "map": MAPS[i], "shape": SHEET, "index": i} for i in range(SAMPLE_COUNT)]
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}


def get_expected_scores(row_count=SAMPLE_COUNT):
    scores = {
        "embedding": F.trustworthiness(X_HIGH[:row_count], X_LOW[:row_count], index=range(row_count)),
        "map": F.geodesic_error(MAPS[:row_count], shape_a=SHEET, corr_a=TRUTH),
        "ring": F.reconstruction_error(X_LOW[:row_count], X_HIGH[:row_count, 0], key="error"),
    }
    return pytest.approx({name: value.item() for name, value in scores.items()}, abs=1e-6)


class Steps:
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
        self.embedding = tcm.Trustworthiness()
        self.map = tcm.GeodesicError()
        self.ring = tcm.ReconstructionError(key="error")

    def training_step(self, batch):
        return self.layer(batch["x"]).square().mean()

    def update_metrics(self, batch):
        self.embedding(batch["x"], batch["z"], batch["index"])
        self.map.update(batch["map"], shape_a=batch["shape"], corr_a=TRUTH, index=batch["index"])
        self.ring.update(batch["z"], batch["x"][:, 0], batch["index"])

    def validation_step(self, batch):
        self.layer(batch["x"])
        self.update_metrics(batch)
        for name in ("embedding", "map", "ring"):
            self.log(name, getattr(self, name), batch_size=len(batch["x"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Model(Steps, lightning.LightningModule):
    pass


class OldNamespaceModel(Steps, pytorch_lightning.LightningModule):
    pass


def fit(model=None, device="cpu", package=lightning, workers=0, checkpoint=None, **options):
    settings = {"accelerator": torch.device(device).type, "devices": 1, "max_epochs": 2, **QUIET, **options}
    trainer = package.Trainer(**settings)
    # The sanity check sees 10 samples, too few for k = 10.
    loader = DataLoader(ITEMS, batch_size=5, num_workers=workers)
    trainer.fit(Model() if model is None else model, DataLoader(ITEMS, batch_size=32), loader, ckpt_path=checkpoint)
    return {name: value.item() for name, value in trainer.callback_metrics.items()}


pytestmark = pytest.mark.filterwarnings("ignore::torch_corrmetrics.UndefinedMetricWarning")


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed", "bf16-true", "64-true"])
def test_sanity_check_epochs_and_precision(precision, device):
    assert fit(device=device, precision=precision) == get_expected_scores()


def test_the_pytorch_lightning_package():
    assert fit(OldNamespaceModel(), package=pytorch_lightning) == get_expected_scores()


def test_limit_val_batches():
    assert fit(limit_val_batches=7) == get_expected_scores(35)


def test_dataloader_workers(device):
    assert fit(device=device, workers=2) == get_expected_scores()


def test_ddp_spawn():
    assert fit(strategy="ddp_spawn", devices=2) == get_expected_scores()


def test_a_compiled_model():
    assert fit(torch.compile(Model(), backend="eager")) == get_expected_scores()


@pytest.mark.parametrize("persistent", [False, True])
def test_resuming_from_a_checkpoint(persistent, tmp_path):
    def create_model():
        model = Model()
        for metric in (model.embedding, model.map, model.ring):
            metric.persistent(persistent)
        return model

    saver = ModelCheckpoint(tmp_path, monitor="embedding", mode="max")
    fit(create_model(), max_epochs=1, callbacks=[saver], enable_checkpointing=True)
    assert fit(create_model(), checkpoint=saver.best_model_path) == get_expected_scores()


class Evaluating(Model):
    """Logs an evaluator and a dict of scores whole, with no `index`."""

    def __init__(self):
        super().__init__()
        self.scores = torch.nn.ModuleList([tcm.EmbeddingEvaluator(prefix="val/"), tcm.MeanRelativeRankError()])

    def validation_step(self, batch):
        for metric in self.scores:
            metric.update(batch["x"], batch["z"])
            self.log_dict(metric, batch_size=len(batch["x"]))


def test_log_dict_takes_an_evaluator_and_searches_once_an_epoch(monkeypatch):
    scores = {f"val/{key}": value for key, value in F.evaluate_embedding(X_HIGH, X_LOW).items()}
    scores |= F.mean_relative_rank_error(X_HIGH, X_LOW)
    sizes = []
    score = tcm.EmbeddingEvaluator._compute_score
    monkeypatch.setattr(
        tcm.EmbeddingEvaluator, "_compute_score", lambda self, rows: sizes.append(len(rows)) or score(self, rows)
    )
    assert fit(Evaluating()) == pytest.approx({key: value.item() for key, value in scores.items()}, abs=1e-6)
    assert sizes == [10, SAMPLE_COUNT, SAMPLE_COUNT]  # the sanity check, and two epochs


def test_one_metric_shared_by_two_loaders_is_an_error():
    class Shared(Model):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch)

    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    with pytest.raises(ValueError, match="each dataloader its own metric"):
        trainer.validate(Shared(), [DataLoader(ITEMS, batch_size=32)] * 2)


def test_log_dict_refuses_a_metric_shared_by_two_loaders_even_without_index():
    class Shared(Evaluating):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch)

    trainer = lightning.Trainer(accelerator="cpu", **QUIET)
    with pytest.raises(ValueError, match="each dataloader its own metric"):
        trainer.validate(Shared(), [DataLoader(ITEMS[:30], batch_size=16), DataLoader(ITEMS[30:], batch_size=16)])
