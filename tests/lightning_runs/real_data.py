"""Validate on FAUST and MNIST under DDP, without `index`: `python -m tests.lightning_runs.real_data DATA`."""

import json
import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import torch_corrmetrics as tcm

WORLD_SIZE = 3  # divides neither 400 pairs nor 5,000 digits


def load_faust_pairs(directory):
    names = [f"{number:03}" for number in range(80, 100)]
    shapes = {name: tcm.Shape.load(directory / f"{name}.off") for name in names}
    truth = {name: tcm.load_indices(directory / f"{name}.vts", base=0) for name in names}
    maps = np.load(directory / "maps.npz")
    return [
        {"p2p21": maps[f"{b}_to_{a}"].astype(int), "corr_a": truth[a], "corr_b": truth[b], "shape_a": shapes[a]}
        for a in names
        for b in names
    ]


class Validation(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.evaluators = torch.nn.ModuleList(
            [tcm.CorrespondenceEvaluator.from_protocol("ulrssm"), tcm.EmbeddingEvaluator()]
        )

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.evaluators[dataloader_idx].update(**batch)
        self.log_dict(self.evaluators[dataloader_idx], add_dataloader_idx=False, batch_size=1)


if __name__ == "__main__":
    data = Path(sys.argv[1])
    mnist = dict(np.load(data / "mnist.npz"))
    digits = [{"x_high": high, "x_low": low} for high, low in zip(mnist["x_high"], mnist["x_low"], strict=True)]
    loaders = [DataLoader(load_faust_pairs(data / "faust")), DataLoader(digits, batch_size=512)]
    trainer = pl.Trainer(accelerator="cpu", devices=WORLD_SIZE, strategy="ddp", logger=False, enable_progress_bar=False)
    trainer.validate(Validation(), loaders, verbose=False)
    if trainer.is_global_zero:
        print(json.dumps({name: value.item() for name, value in trainer.callback_metrics.items()}))
