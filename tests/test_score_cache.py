"""The cache of the scores that explanations are computed from."""

import numpy as np
import pandas as pd
import pytest

from stopwell.explainability import score_cache
from stopwell.explainability.score_cache import get_or_compute_scores, hash_request


def test_key_changes_with_any_cell_fold_or_model():
    inputs = pd.DataFrame({"number": [1.0, np.nan], "text": ["a", None], "photo": [b"\xff\xd8", None]})
    folds = np.array([1, 2])
    keys = [
        hash_request(inputs, folds, "model"),
        hash_request(inputs, folds, "other"),
        hash_request(inputs, folds[::-1], "model"),
        hash_request(inputs.assign(photo=[b"\xff\xd9", None]), folds, "model"),
        *(hash_request(inputs.assign(**{name: inputs[name].array[::-1]}), folds, "model") for name in inputs),
    ]
    assert len(set(keys)) == len(keys)
    assert hash_request(inputs.copy(), folds, "model") == keys[0]


def test_scores_are_computed_again_only_if_their_file_is_damaged(tmp_path):
    scores = np.arange(4.0).reshape(2, 2)
    get_or_compute_scores(tmp_path, "key", lambda: scores)
    assert np.array_equal(get_or_compute_scores(tmp_path, "key", pytest.fail), scores)
    (tmp_path / "key.safetensors").write_bytes(b"damaged")
    assert np.array_equal(get_or_compute_scores(tmp_path, "key", lambda: -scores), -scores)


def test_cache_keeps_a_bounded_number_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(score_cache, "MAX_FILE_COUNT", 2)
    for key in "abcd":
        get_or_compute_scores(tmp_path, key, lambda: np.zeros((1, 1)))
    assert len(list(tmp_path.iterdir())) == 2
