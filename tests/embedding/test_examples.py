"""The examples of the embedding metrics run, and reach the conclusions that they describe."""

from examples import best_embedding, self_supervised


def test_best_embedding_prefers_t_sne_to_a_projection(tmp_path):
    assert best_embedding.main(tmp_path / "best.png", n_digits=130).startswith("t-SNE")
    assert (tmp_path / "best.png").stat().st_size > 10_000


def test_self_supervised_training_improves_the_knn_probe():
    initial_scores, final_scores = self_supervised.main()
    assert final_scores["val/knn_accuracy"] > initial_scores["val/knn_accuracy"] + 0.02
    assert 8 < final_scores["val/effective_rank"] <= 16
