"""Train a small contrastive encoder in Lightning, and log its effective rank and a kNN probe.

It runs in seconds on a CPU and needs no download: the digits come with scikit-learn. The labels are used only by the
probe, which classifies every fifth digit by its nearest neighbours among the others, which are the training set.
"""

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import affine_grid, cross_entropy, grid_sample, normalize
from torch.utils.data import DataLoader, TensorDataset

from torch_corrmetrics import EmbeddingEvaluator

TEMPERATURE = 0.3


def augment_images(images):
    """Apply a small random affine transform and noise to each `[1, 8, 8]` image."""
    transforms = torch.eye(2, 3, device=images.device) + 0.1 * torch.randn(len(images), 2, 3, device=images.device)
    warped = grid_sample(images, affine_grid(transforms, images.shape, align_corners=False), align_corners=False)
    return warped + 0.1 * torch.randn_like(warped)


class ContrastiveEncoder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 16))
        self.scores = EmbeddingEvaluator(["effective_rank", "knn_accuracy"], metric_low="cosine", prefix="val/")

    def training_step(self, images):
        first_view = normalize(self.encoder(augment_images(images)))
        second_view = normalize(self.encoder(augment_images(images)))
        matching_indices = torch.arange(len(images), device=self.device)
        return cross_entropy(first_view @ second_view.T / TEMPERATURE, matching_indices)

    def validation_step(self, batch):
        images, labels, is_reference = batch
        self.scores.update(x_low=self.encoder(images), labels=labels, is_reference=is_reference)
        # Lightning computes the scores over all ranks at the end of the epoch, and then resets the evaluator.
        self.log_dict(self.scores, batch_size=len(images))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=5e-3)


def main(epoch_count=20):
    """Return the scores before and after training."""
    lightning.seed_everything(0, verbose=False)
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    is_reference = torch.arange(len(images)) % 5 > 0
    training_loader = DataLoader(images[is_reference], batch_size=256, shuffle=True)
    validation_loader = DataLoader(TensorDataset(images, torch.tensor(digits.target), is_reference), batch_size=512)

    model = ContrastiveEncoder()
    trainer = lightning.Trainer(
        max_epochs=epoch_count,
        check_val_every_n_epoch=5,
        num_sanity_val_steps=0,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    (initial_scores,) = trainer.validate(model, validation_loader, verbose=False)
    trainer.fit(model, training_loader, validation_loader)
    (final_scores,) = trainer.validate(model, validation_loader, verbose=False)
    print(f"{'':20}untrained  trained")
    for name, score in final_scores.items():
        print(f"{name:20}{initial_scores[name]:9.3f}{score:9.3f}")
    return initial_scores, final_scores


if __name__ == "__main__":
    main()
