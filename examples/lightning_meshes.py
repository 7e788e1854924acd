"""Train a small matching network on meshes of differing sizes, and validate it from its features and the meshes alone.

Run it with `python examples/lightning_meshes.py`. It generates its shapes, so it needs no download.
"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from torch_corrmetrics import CorrespondenceEvaluator, Shape
from torch_corrmetrics.functional import nearest_map

CATEGORIES = ["same_bend", "opposite_bend"]


def make_bent_sheet(generator):
    """Return a sheet of random resolution and curvature, and the coordinates of its vertices when it is flat."""
    rows, columns = torch.randint(10, 16, (2,), generator=generator).tolist()
    flat = torch.cartesian_prod(torch.linspace(-1, 1, rows), torch.linspace(-1, 1, columns))
    radius = 1 / (6 * torch.rand((), generator=generator) - 3)
    angle = flat[:, 0] / radius
    vertices = torch.stack([radius * angle.sin(), flat[:, 1], radius * (1 - angle.cos())], dim=1)
    corners = torch.arange(rows * columns).view(rows, columns)[:-1, :-1].reshape(-1, 1)
    faces = torch.cat([corners + torch.tensor(face) for face in ([0, columns, 1], [1, columns, columns + 1])])
    return Shape(vertices, faces), flat


class SheetPairs(Dataset):
    """Each item has the keys that `update` takes."""

    def __init__(self, size, seed):
        generator = torch.Generator().manual_seed(seed)
        self.sheets = [make_bent_sheet(generator) for _ in range(size + 1)]

    def __len__(self):
        return len(self.sheets) - 1

    def __getitem__(self, index):
        (shape_a, flat_a), (shape_b, flat_b) = self.sheets[index : index + 2]
        is_same_bend = shape_a.vertices[0, 2] * shape_b.vertices[0, 2] > 0
        category = "same_bend" if is_same_bend else "opposite_bend"
        return {"shape_a": shape_a, "shape_b": shape_b, "corr_a": nearest_map(flat_a, flat_b), "category": category}


def collate_lists(pairs):
    """Pairs of differing sizes need no padding: a batch is a list for each input."""
    return {name: [pair[name] for pair in pairs] for name in pairs[0]}


class Matcher(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Linear(3, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 16))
        self.evaluator = CorrespondenceEvaluator(categories=CATEGORIES, prefix="val/")

    def forward(self, vertices):
        return nn.functional.normalize(self.network(vertices), dim=-1)

    def training_step(self, batch):
        loss = 0
        for shape_a, shape_b, corr_a in zip(batch["shape_a"], batch["shape_b"], batch["corr_a"], strict=True):
            loss += nn.functional.cross_entropy(self(shape_b.vertices) @ self(shape_a.vertices).T / 0.07, corr_a)
        return loss

    def validation_step(self, batch):
        feat_a, feat_b = ([self(shape.vertices) for shape in batch[side]] for side in ("shape_a", "shape_b"))
        self.evaluator.update(batch, feat_a=feat_a, feat_b=feat_b)  # the map is the nearest feature by cosine
        self.log_dict(self.evaluator)  # computed once an epoch over all ranks, and then reset

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main():
    """Return the validation scores before and after training."""
    torch.manual_seed(0)
    training = DataLoader(SheetPairs(32, seed=0), batch_size=4, shuffle=True, collate_fn=collate_lists)
    validation = DataLoader(SheetPairs(7, seed=1), batch_size=4, collate_fn=collate_lists)
    model = Matcher()
    trainer = lightning.Trainer(max_epochs=10, devices=1, logger=False, enable_checkpointing=False)
    (before,) = trainer.validate(model, validation)
    trainer.fit(model, training, validation)
    (after,) = trainer.validate(model, validation)
    return before, after


if __name__ == "__main__":
    main()
