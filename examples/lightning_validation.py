"""A Lightning validation under DDP that logs correspondence and embedding metrics.

It uses every GPU, or else two CPU processes, and needs no download: the digits come with scikit-learn, and the shapes
are generated. Neither dataset divides by the number of ranks, so the sampler pads them.
The metrics detect the padding, and count each sample once.
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader

from torch_corrmetrics import (
    PCKAUC,
    CorrespondenceEvaluator,
    EmbeddingEvaluator,
    GeodesicError,
    Shape,
    SoftGeodesicError,
)
from torch_corrmetrics.functional import nearest_map


def load_digit_images():
    return torch.tensor(load_digits().data, dtype=torch.float32) / 16


def create_wavy_sheet(phase, side=24):
    x, y = torch.cartesian_prod(torch.linspace(-1, 1, side), torch.linspace(-1, 1, side)).T
    corners = torch.arange(side**2).view(side, side)[:-1, :-1].reshape(-1, 1)
    faces = torch.cat([corners + torch.tensor(face) for face in ([0, side, 1], [1, side, side + 1])])
    return Shape(torch.stack([x + 0.1 * torch.sin(2 * y + phase), y, 0.3 * torch.sin(3 * x + phase)], 1), faces)


def create_shape_pairs(count=11):
    """Return pairs of poses of one sheet, so vertex i of B corresponds to vertex i of A."""
    sheets = [create_wavy_sheet(0.6 * pose) for pose in range(count + 1)]
    return [{"a": sheets[i], "b": sheets[i + 1]} for i in range(count)]


class Model(lightning.LightningModule):
    """A placeholder for your networks: a linear encoder of digits, and random Fourier features of vertices."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(64, 2, bias=False)
        self.encoder.weight.data = (
            torch.linalg.eigh(load_digit_images().double().T.cov()).eigenvectors[:, -2:].T.float()
        )
        self.frequencies = nn.Parameter(4 * torch.randn(3, 64, generator=torch.Generator().manual_seed(0)))

        self.embedding_scores = EmbeddingEvaluator(prefix="val/")
        self.map_scores = CorrespondenceEvaluator([GeodesicError(), PCKAUC(), SoftGeodesicError()], prefix="val/")

    def compute_features(self, shapes):
        return [torch.sin(shape.vertices.to(self.frequencies) @ self.frequencies + 1) for shape in shapes]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        if dataloader_idx == 0:
            scores = self.embedding_scores
            batch_size = len(batch)
            scores.update(batch, self.encoder(batch))
        else:
            scores = self.map_scores
            batch_size = len(batch["a"])
            features = {"feat_a": self.compute_features(batch["a"]), "feat_b": self.compute_features(batch["b"])}
            scores.update(p2p21=nearest_map(**features), **features, shape_a=batch["a"], corr_a="identity")
        # Lightning computes the scores over all ranks at the end of the epoch, and then resets the evaluator.
        self.log_dict(scores, add_dataloader_idx=False, batch_size=batch_size)

    def val_dataloader(self):
        return DataLoader(load_digit_images(), batch_size=256), DataLoader(create_shape_pairs(), batch_size=2)


def main():
    hardware = (
        {"accelerator": "gpu", "devices": -1} if torch.cuda.is_available() else {"accelerator": "cpu", "devices": 2}
    )
    trainer = lightning.Trainer(strategy="ddp", logger=False, enable_progress_bar=False, **hardware)
    trainer.validate(Model(), verbose=False)
    if trainer.is_global_zero:
        print(f"Scores over {trainer.world_size} ranks:")
        for name, value in trainer.callback_metrics.items():
            print(f"{name:<26}{value:.6f}")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
