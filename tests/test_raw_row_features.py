"""Features of raw texts, tables and images, against scikit-learn where it has an equivalent."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

from helpers import load_splits, make_text_rows
from stopwell import StopwellError
from stopwell.features.factory import fit_features, load_features
from stopwell.features.settings import FeatureConfig


def test_tfidf_matches_sklearn_after_reloading(tmp_path):
    train = load_splits("topics")["train"]
    valid = load_splits("topics")["valid"]
    features, inputs = fit_features(train, FeatureConfig(text={"ngrams": 2, "min_texts": 2}))
    for name, content in features.serialize().items():
        (tmp_path / name).write_bytes(content)
    reference = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), min_df=2).fit(train.inputs["text"])
    assert abs(inputs.sparse - reference.transform(train.inputs["text"])).max() < 1e-6
    loaded = load_features(tmp_path).transform(valid.inputs)
    assert abs(loaded.sparse - reference.transform(valid.inputs["text"])).max() < 1e-6


@given(texts=st.lists(st.text(st.sampled_from("aBé_7 \n\u00a0-.ж"), max_size=20), max_size=5), ngrams=st.integers(1, 3))
def test_word_ngrams_match_sklearn(texts, ngrams):
    texts = ["one word", *texts]
    features, inputs = fit_features(make_text_rows(texts), FeatureConfig(text={"ngrams": ngrams}))
    reference = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, ngrams))
    assert abs(inputs.sparse - reference.fit_transform(texts)).max() < 1e-6
    assert not features.transform(["", "unknown"]).sparse.nnz


def test_character_ngrams_match_sklearn():
    train = load_splits("topics")["train"]
    features, inputs = fit_features(train, FeatureConfig(text={"characters": True}))
    reference = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True).fit_transform(
        train.inputs["text"]
    )
    assert abs(inputs.sparse[:, len(features.preprocessor.vocabularies[0].terms) :] - reference).max() < 1e-6


@pytest.mark.parametrize(
    ("strip", "words"),
    [
        ([], "ann bob body from quoted sign writes"),
        (["headers"], "bob body quoted sign writes"),
        (["quotes"], "ann body from sign"),
        (["footers", "quotes", "headers"], "body"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_parts_of_a_post_can_be_stripped(strip, words, newline):
    post = "From: Ann\n\nBob writes:\n> quoted\nbody\n-- \nsign\n".replace("\n", newline)
    features, _ = fit_features(make_text_rows([post, "body\n\nbody"]), FeatureConfig(text={"strip": strip}))
    assert set(features.preprocessor.vocabularies[0].terms) == set(words.split())


def test_columns_match_by_name_and_missing_values_get_the_mean():
    train = load_splits("iris")["train"]
    features, inputs = fit_features(train, FeatureConfig())
    assert np.array_equal(features.transform(train.inputs.iloc[:, ::-1].assign(extra="x")).dense, inputs.dense)
    assert inputs.dense.std(axis=0) == pytest.approx(1, abs=1e-4)
    assert not features.transform([[np.nan] * 4]).dense.any()


def test_images_can_be_rows_of_pixels():
    train = load_splits("digits")["train"]
    features, inputs = fit_features(train, FeatureConfig())
    assert np.array_equal(features.transform(pd.DataFrame(inputs.reshape(-1, 64).astype(float))), inputs)
    assert np.array_equal(features.transform(inputs[..., 0].tolist()), inputs)


@pytest.mark.parametrize(
    ("source", "rows", "message"),
    [
        ("digits", np.full((1, 64), 255), "between 0 and 16"),
        ("digits", np.full((1, 64), 0.5), "whole numbers"),
        ("digits", np.zeros((1, 784)), "shape"),
        ("iris", [1, 2, 3, 4], "list of rows"),
        ("iris", [["a", 2, 3, 4]], "not a number"),
        ("iris", [[np.inf, 2, 3, 4]], "infinite"),
        ("iris", pd.DataFrame({"a": [1]}), "the rows lack"),
        ("topics", "one text", "list of rows"),
    ],
)
def test_invalid_raw_rows_are_refused(source, rows, message):
    with pytest.raises(StopwellError, match=message):
        fit_features(load_splits(source)["train"], FeatureConfig())[0].transform(rows)


def test_texts_without_words_are_refused():
    with pytest.raises(StopwellError, match="no words"):
        fit_features(make_text_rows(["", "?"]), FeatureConfig())
