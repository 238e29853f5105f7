"""A stopper identifies validation rows by a fingerprint of their model inputs."""

from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import framework_runs
import stopwell
from framework_runs import FIT_FUNCTIONS, X_VALID, Y_VALID, FitConfig, fit_torch, record_end_events
from stopwell.integrations.torch import inputs as inputs_module
from stopwell.metrics.classification import compute_log_losses
from stopwell.stopping.fingerprints import combine_keys, hash_rows

pytestmark = pytest.mark.filterwarnings("ignore")
INPUTS = torch.tensor(X_VALID[:40])
LABELS = torch.tensor(Y_VALID[:40])
KEYS = hash_rows(X_VALID[:40])


def test_keys_are_stable_across_processes_and_releases():
    assert hash_rows(np.array([[1.5, 2.0]])).tolist() == [2384065808758877505]


@given(seed=st.integers(0, 999), padding=st.integers(0, 5), pad_token=st.integers(0, 3), pads_left=st.booleans())
def test_key_depends_only_on_the_unpadded_row(seed, padding, pad_token, pads_left):
    generator = np.random.default_rng(seed)
    tokens = generator.integers(4, 1000, (9, 6))
    order = generator.permutation(9)
    widths = ((0, 0), (padding, 0) if pads_left else (0, padding))
    padded = np.pad(tokens, widths, constant_values=pad_token).astype(np.int32)
    keys = hash_rows(tokens)
    assert np.array_equal(hash_rows(padded[order], np.pad(np.ones_like(tokens), widths)), keys[order])
    assert len({*keys, *hash_rows(tokens[:, ::-1])}) == 18


@pytest.mark.parametrize(
    ("framework", "is_auto"),
    [("torch", True), *product(["lightning", "trainer", "keras"], [True, False])],
)
@pytest.mark.slow
def test_adapter_keys_rows_by_their_inputs(framework, is_auto, tmp_path, monkeypatch):
    order = np.random.default_rng(1).permutation(len(Y_VALID))
    monkeypatch.setattr(framework_runs, "X_VALID", X_VALID[order])
    monkeypatch.setattr(framework_runs, "Y_VALID", Y_VALID[order])
    with record_end_events() as events:
        result = FIT_FUNCTIONS[framework](is_auto, FitConfig(tmp_path, epochs=1, valid_batch_size=100))
    rows = events[0].rows()
    assert rows.keys.dtype == np.uint64
    assert np.array_equal(rows.keys, hash_rows(X_VALID)[order])
    assert rows.losses == pytest.approx(compute_log_losses(result.logits, Y_VALID[order]), abs=1e-3)
    assert events[0].shipped_rows() is rows


@pytest.mark.slow
def test_shipped_rows_are_scored_after_the_cooldown(tmp_path):
    config = FitConfig(tmp_path, epochs=300, give_back=True, stopper_options={"effort": 0.1})
    with record_end_events() as events:
        result = fit_torch(True, config)
    rows = events[0].rows()
    shipped_rows = events[0].shipped_rows()
    assert shipped_rows.logits == pytest.approx(result.logits, abs=1e-5)
    assert shipped_rows.losses.mean() < 0.7 * rows.losses.mean()
    assert np.array_equal(shipped_rows.keys, rows.keys)


def test_inputs_are_hashed_once_and_only_for_a_listener(tmp_path, monkeypatch):
    calls = []

    def record_call(*arguments):
        calls.append(arguments)
        return hash_rows(*arguments)

    monkeypatch.setattr(inputs_module, "hash_rows", record_call)
    fit_torch(True, FitConfig(tmp_path, epochs=3))
    assert not calls
    with record_end_events():
        fit_torch(True, FitConfig(tmp_path, epochs=3))
    assert len(calls) == 1


class TwoLayerNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(64, 8)
        self.head = nn.Linear(8, 10)

    def forward(self, inputs, extra=None, targets=None):
        features = self.body(inputs["pixels"] if isinstance(inputs, dict) else inputs)
        logits = self.head(features if extra is None else features + extra.sum())
        return logits if targets is None else functional.cross_entropy(logits, targets, reduction="none")


def find_keys(validate):
    model = TwoLayerNet()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stopper = stopwell.TorchAutoStopping(model, optimizer, lambda: validate(model), max_steps=1, verbose=False)
    with record_end_events() as events:
        for inputs, labels in stopper.batches([(INPUTS, LABELS)]):
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return events[0].rows().keys


VALIDATIONS = {
    "batches": lambda model: (torch.cat([model(batch) for batch in INPUTS.split(13)]), LABELS),
    "single rows": lambda model: (torch.cat([model(batch) for batch in INPUTS.split(1)]), LABELS),
    "numpy": lambda model: (np.concatenate([model(batch).numpy() for batch in INPUTS.split(7)]), LABELS.numpy()),
    "submodules": lambda model: (
        torch.cat([model.head(model.body(batch).relu()) for batch in INPUTS.split(9)]),
        LABELS,
    ),
    "forward": lambda model: (model.forward(INPUTS), LABELS),
    "dict": lambda model: (model(inputs={"pixels": INPUTS, "unused": LABELS}), LABELS),
    "labels passed to the model": lambda model: model(INPUTS, targets=LABELS),
    "augmentation": lambda model: ((model(INPUTS) + model(INPUTS.flip(1))) / 2, LABELS),
    "an unrelated call": lambda model: (model(torch.ones(40, 64)), model(INPUTS), LABELS)[1:],
}


@pytest.mark.parametrize("name", VALIDATIONS)
def test_keys_do_not_depend_on_how_validate_calls_the_model(name):
    assert np.array_equal(find_keys(VALIDATIONS[name]), KEYS)


def test_key_covers_all_inputs_of_a_row():
    other = INPUTS.flip(0)
    expected = combine_keys([KEYS, KEYS[::-1]])
    assert np.array_equal(find_keys(lambda model: (model(extra=other, inputs=INPUTS), LABELS)), expected)
    assert np.array_equal(find_keys(lambda model: (model(INPUTS) - model(other), LABELS)), expected)


UNTRACEABLE_VALIDATIONS = {
    "reordered": lambda model: (model(INPUTS)[torch.arange(39, -1, -1)], LABELS.flip(0)),
    "filtered": lambda model: (model(INPUTS)[:20], LABELS[:20]),
    "an input with another first axis": lambda model: (model(INPUTS, torch.ones(7, 40)), LABELS),
    "no module call": lambda model: (INPUTS @ model.body.weight.T @ model.head.weight.T, LABELS),
}


@pytest.mark.parametrize("name", UNTRACEABLE_VALIDATIONS)
def test_untraceable_rows_have_no_keys(name):
    assert find_keys(UNTRACEABLE_VALIDATIONS[name]) is None


@pytest.mark.slow
def test_padded_sequence_keys_do_not_depend_on_batch_size(tmp_path):
    import transformers

    generator = np.random.default_rng(0)
    texts = [generator.integers(2, 20, generator.integers(3, 9)) for _ in range(21)]

    def collate_texts(batch):
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(text) for text in batch], batch_first=True, padding_value=1)
        return {"input_ids": tokens, "attention_mask": tokens != 1, "labels": tokens.masked_fill(tokens == 1, -100)}

    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    for batch_size in (4, 21):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=1, save_strategy="no", use_cpu=True, per_device_eval_batch_size=batch_size
        )
        model = transformers.GPT2LMHeadModel(config)
        with record_end_events() as events:
            callbacks = [stopwell.TrainerAutoStopping()]
            transformers.Trainer(model, arguments, collate_texts, texts, texts, callbacks=callbacks).train()
        assert events[0].rows().keys.tolist() == [hash_rows(text[None])[0] for text in texts]


@pytest.mark.slow
def test_keras_keys_cover_dict_inputs_with_strings():
    import keras
    import tensorflow as tf

    words = np.array([[f"word {index % 7}"] for index in range(40)])
    inputs = {"pixels": keras.Input((64,)), "word": keras.Input((1,), dtype="string")}
    embedded = keras.layers.Flatten()(keras.layers.Embedding(5, 2)(keras.layers.Hashing(5)(inputs["word"])))
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()([inputs["pixels"], embedded])))
    model.compile("sgd", "mse")
    dataset = tf.data.Dataset.from_tensor_slices(({"word": words, "pixels": X_VALID[:40]}, Y_VALID[:40]))
    with record_end_events() as events:
        for batch_size in (7, 40):
            model.fit(dataset.batch(40), verbose=0, callbacks=[stopwell.KerasAutoStopping(dataset.batch(batch_size))])
    assert np.array_equal(events[0].rows().keys, events[1].rows().keys)
    assert len(set(events[0].rows().keys)) == 40
