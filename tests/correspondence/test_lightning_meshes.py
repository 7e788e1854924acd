"""The example of a Lightning module over meshes of differing sizes."""

import lightning
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examples import lightning_meshes as example
from torch_corrmetrics.functional import geodesic_error, nearest_map

pytestmark = pytest.mark.filterwarnings("ignore:.*(workers|LeafSpec|sync_dist)")


def test_training_improves_the_logged_scores():
    before, after = example.main()
    assert {"val/geodesic_error", "val/soft_geodesic_error", "val/pck_auc", "val/dirichlet_energy"} < after.keys()
    for key in ("val/geodesic_error", "val/soft_geodesic_error"):
        assert after[key] < 0.75 * before[key]


def collate_padded(pairs):
    lists = example.collate_lists(pairs)
    batch = {"corr_a": pad_sequence(lists["corr_a"], True, -1), "category": lists["category"]}
    for side in "ab":
        shapes = lists[f"shape_{side}"]
        vertices = pad_sequence([shape.vertices for shape in shapes], True)
        batch[f"shape_{side}"] = vertices, pad_sequence([shape.faces for shape in shapes], True, -1)
        batch[f"n_{side}"] = torch.tensor([shape.n_vertices for shape in shapes])
    return batch


class PaddedMatcher(example.Matcher):
    def validation_step(self, batch):
        feat_a = self(batch["shape_a"][0])
        feat_b = self(batch["shape_b"][0])
        p2p21 = nearest_map(feat_a, feat_b, metric="cosine", n_a=batch["n_a"], n_b=batch["n_b"])
        self.evaluator.update(batch, p2p21=p2p21, feat_a=feat_a, feat_b=feat_b)
        self.log_dict(self.evaluator)


def test_a_padded_batch_logs_the_same():
    def validate(module, collate):
        torch.manual_seed(0)
        trainer = lightning.Trainer(devices=1, precision="64-true", logger=False, enable_progress_bar=False)
        return trainer.validate(module(), DataLoader(pairs, batch_size=3, collate_fn=collate), verbose=False)[0]

    pairs = example.SheetPairs(7, seed=1)
    pairs.sheets = [(type(shape)(shape.vertices.double(), shape.faces), flat) for shape, flat in pairs.sheets]
    assert len({shape.n_vertices for shape, _ in pairs.sheets}) > 3
    assert validate(PaddedMatcher, collate_padded) == pytest.approx(
        validate(example.Matcher, example.collate_lists), rel=1e-9
    )


def test_features_alone_log_the_hard_map_by_category():
    pairs = example.SheetPairs(7, seed=1)
    module = example.Matcher()
    trainer = lightning.Trainer(devices=1, accelerator="cpu", logger=False, enable_progress_bar=False)
    (logged,) = trainer.validate(
        module, DataLoader(pairs, batch_size=3, collate_fn=example.collate_lists), verbose=False
    )
    errors = {category: [] for category in example.CATEGORIES}
    for pair in map(pairs.__getitem__, range(len(pairs))):
        p2p21 = (module(pair["shape_b"].vertices).double() @ module(pair["shape_a"].vertices).double().T).argmax(1)
        errors[pair["category"]].append(geodesic_error(p2p21, shape_a=pair["shape_a"], corr_a=pair["corr_a"]))
    for category, values in errors.items():
        assert logged[f"val/{category}/geodesic_error"] == pytest.approx(torch.stack(values).mean().item(), rel=1e-3)
