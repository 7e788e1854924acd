"""`LogCurves` under real trainers and real loggers."""

import io
import os
from pathlib import Path

import lightning.pytorch
import numpy as np
import pytest
import pytorch_lightning
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from matplotlib import pyplot
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MetricCollection

import torch_corrmetrics as tcm
from tests.common.ranks import run_ranks
from torch_corrmetrics import functional
from torch_corrmetrics._metric import plotting
from torch_corrmetrics.lightning import LogCurves

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")

X_HIGH = torch.randn(31, 4, generator=torch.Generator().manual_seed(0))
EXPECTED_R_NX = functional.co_ranking_curve(X_HIGH, X_HIGH[:, :2], k_max=4, index=torch.arange(31)).r_nx
LINE = (torch.arange(5.0) - torch.arange(5.0)[:, None]).abs()


def create_model(package, reset_hook=None):
    class Model(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.curve = tcm.CoRankingCurve(4)
            self.in_training = tcm.CoRankingCurve(4)
            self.logged = tcm.EmbeddingEvaluator([tcm.Trustworthiness(3), tcm.CoRankingCurve(4)], key="trustworthiness")
            self.maps = MetricCollection({"all": tcm.CorrespondenceEvaluator([tcm.PCK(), tcm.PCKCurve()])})

        def training_step(self, batch):
            self.in_training.update(batch[0], batch[0])
            return self.weight**2

        def validation_step(self, batch):
            x, index = batch
            self.curve.update(x, x[:, :2], index)
            self.logged.update(x, x[:, :2], index)
            self.log("trustworthiness", self.logged)  # so Lightning resets it
            self.maps.update(p2p21=[0, 1, 2, 4, 4], corr_a=[0, 1, 2, 3, 4], dist_a=LINE)

        test_step = validation_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    if reset_hook:
        setattr(Model, reset_hook, lambda self: self.curve.reset())
    return Model()


def create_loader():
    return DataLoader(TensorDataset(X_HIGH, torch.arange(31)), batch_size=8)


def create_trainer(package, logger, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"devices": 1, "max_epochs": 2, "log_every_n_steps": 1} | options
    return package.Trainer(accelerator="cpu", callbacks=[LogCurves()], logger=logger, **quiet, **options)


def record_curves(setattr):
    """Return a list that collects the R_NX curves as they are drawn."""
    drawn = []
    draw = plotting.draw_curves

    def record_and_draw(curves, ax):
        drawn.extend(curve.r_nx for curve in curves.values() if hasattr(curve, "r_nx"))
        return draw(curves, ax)

    setattr(plotting, "draw_curves", record_and_draw)
    return drawn


def load_images(directory):
    events = EventAccumulator(str(directory), {"images": 0}).Reload()
    return {tag: events.Images(tag) for tag in events.Tags()["images"]}


def get_tags(stage):
    return {f"{stage}/curve", f"{stage}/logged/co_ranking_curve", f"{stage}/maps.all/pck_curve"}


@pytest.mark.parametrize(
    ("package", "reset_hook"),
    [
        (lightning.pytorch, None),
        (pytorch_lightning, "on_validation_epoch_end"),
        (lightning.pytorch, "on_validation_epoch_start"),
    ],
)
def test_tensorboard_gets_each_epochs_curves(package, reset_hook, tmp_path, monkeypatch):
    drawn = record_curves(monkeypatch.setattr)
    model = create_model(package, reset_hook)
    pyplot.close("all")
    logger = package.loggers.TensorBoardLogger(tmp_path)
    trainer = create_trainer(package, [package.loggers.CSVLogger(tmp_path, "csv"), logger])
    trainer.fit(model, create_loader(), create_loader())
    trainer.test(model, create_loader(), verbose=False)

    images = load_images(logger.log_dir)
    steps = {tag: [image.step for image in events] for tag, events in images.items()}
    assert steps == dict.fromkeys(get_tags("val"), [4, 8]) | dict.fromkeys(get_tags("test"), [8])  # noqa: RUF024
    pixels = pyplot.imread(io.BytesIO(images["val/curve"][0].encoded_image_string))
    assert (pixels[..., 2] - pixels[..., 0] > 0.4).sum() > 500  # the blue line
    assert len(drawn) == 6
    assert all(torch.equal(curve, EXPECTED_R_NX) for curve in drawn)
    assert float(trainer.callback_metrics["trustworthiness"]) == pytest.approx(
        float(functional.trustworthiness(X_HIGH, X_HIGH[:, :2], 3))
    )
    assert torch.equal(model.curve.compute().r_nx, EXPECTED_R_NX)  # still there after the run
    assert model.in_training.update_count == 8
    assert not pyplot.get_fignums()


def test_it_warns_without_a_supported_logger():
    with pytest.warns(UserWarning, match="no TensorBoard or W&B logger"):
        create_trainer(lightning.pytorch, False).validate(
            create_model(lightning.pytorch), create_loader(), verbose=False
        )


def test_weights_and_biases_offline(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    wandb = pytest.importorskip("wandb")
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    logger = lightning.pytorch.loggers.WandbLogger(save_dir=tmp_path, offline=True, settings=settings)
    try:
        create_trainer(lightning.pytorch, logger).validate(
            create_model(lightning.pytorch), create_loader(), verbose=False
        )
    finally:
        wandb.finish()
        wandb.teardown()
    image_paths = list(tmp_path.glob("wandb/offline-run-*/files/media/images/val/**/*.png"))
    assert len(image_paths) == 3
    assert all(np.std(pyplot.imread(path)) > 0.05 for path in image_paths)


def fit_on_one_rank(rank, world_size):
    os.environ["LOCAL_RANK"] = str(rank)  # tells Lightning that the processes are there already
    drawn = record_curves(setattr)
    model = create_model(lightning.pytorch)
    if rank:  # this rank never updates one of the curves
        model.maps.update = lambda **inputs: None
    logger = lightning.pytorch.loggers.TensorBoardLogger(os.environ["CURVE_LOGS"], version=0)
    options = {"devices": world_size, "strategy": "ddp", "plugins": [LightningEnvironment()]}
    create_trainer(lightning.pytorch, logger, **options).fit(model, create_loader(), create_loader())
    return drawn


def test_two_ranks_log_the_whole_curve_once(tmp_path, monkeypatch):
    monkeypatch.setenv("CURVE_LOGS", str(tmp_path))
    first, second = run_ranks(fit_on_one_rank, 2)
    assert len(first) == 4
    assert second == []
    assert all(torch.equal(curve, EXPECTED_R_NX) for curve in first)
    images = load_images(Path(tmp_path, "lightning_logs", "version_0"))
    assert {tag: len(events) for tag, events in images.items()} == dict.fromkeys(get_tags("val"), 2)
