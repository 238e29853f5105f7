"""Features stay aligned with their labels, every member trains, and stored weights reproduce the reported loss."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from helpers import PATHS, LoopHarness, make_passenger_table, run_stages
from stopwell import StopwellError
from stopwell.core.files import read_arrays, write_arrays
from stopwell.core.system_resources import has_bf16_cpu
from stopwell.data.rows import Rows
from stopwell.features.transformer import apply_transformer, fit_transformer
from stopwell.inference.verification import verify_stored_model
from stopwell.models.backends.torch import TorchBackend
from stopwell.records.run import Record
from stopwell.records.schema import Schema
from stopwell.training.batches import create_batches
from stopwell.training.data import TrainingData
from stopwell.training.settings import Experiment

SEEDS = st.integers(0, 2**16)
ALIGNED_FUNCTIONS = {
    "sort": lambda table: table.sort_values("store"),
    "reverse": lambda table: table.iloc[::-1],
    "groupby": lambda table: table.groupby("store")[["price"]].apply(lambda group: group),
    "lag": lambda table: table.sort_values("store").assign(lag=lambda rows: rows.groupby("store")["price"].shift()),
    "running count": lambda table: table.assign(count=table.groupby("store").cumcount()).reset_index(drop=True),
    "named index": lambda table: table.set_index("rank"),
    "merge": lambda table: table.merge(pd.DataFrame({"store": range(5), "size": range(5)}), how="left"),
}
MISALIGNED_FUNCTIONS = {
    "reset index": lambda table: table.sort_values("store").reset_index(drop=True),
    "array": lambda table: 2 * table.sort_values("price").to_numpy(),
    "sparse": lambda table: sparse.csr_matrix(table.iloc[::-1].to_numpy()),
    "sorted merge": lambda table: table.merge(pd.DataFrame({"store": range(5), "size": range(5)}), sort=True),
}


class FunctionTransformer:
    def __init__(self, function):
        self.function = function

    def fit(self, table, labels):
        pass

    def transform(self, table):
        return self.function(table)

    def call(self):
        """Stand in for the setting that names it."""
        return self


def make_sales_table(seed, row_count):
    random = np.random.default_rng(seed)
    columns = {"store": random.integers(5, size=row_count), "price": random.normal(size=row_count)}
    return pd.DataFrame(columns | {"rank": random.permutation(row_count)}, index=random.permutation(row_count))


@pytest.mark.parametrize("name", ALIGNED_FUNCTIONS)
@settings(max_examples=8)
@given(seed=SEEDS, row_count=st.integers(30, 200))
def test_transformer_output_follows_the_input_order(name, seed, row_count):
    table = make_sales_table(seed, row_count)
    transformer, output = fit_transformer(FunctionTransformer(ALIGNED_FUNCTIONS[name]), table, np.zeros(row_count))
    assert output["price"].tolist() == table["price"].tolist()
    new_rows = pd.concat([make_sales_table(seed + 1, 7)] * 2)
    assert apply_transformer(transformer, new_rows)["price"].tolist() == new_rows["price"].tolist()


@pytest.mark.parametrize("name", MISALIGNED_FUNCTIONS)
@settings(max_examples=8)
@given(seed=SEEDS, row_count=st.integers(30, 700), sort_column=st.sampled_from(["store", "price", "rank"]))
def test_transformer_that_reorders_without_an_index_is_refused(name, seed, row_count, sort_column):
    table = make_sales_table(seed, row_count).sort_values(sort_column)
    with pytest.raises(StopwellError, match="changes the order of the rows"):
        fit_transformer(FunctionTransformer(MISALIGNED_FUNCTIONS[name]), table, np.zeros(row_count))


@given(
    seed=SEEDS,
    row_count=st.integers(3, 60),
    batch_size=st.integers(1, 70),
    member_count=st.integers(1, 12),
    is_cooling=st.booleans(),
)
def test_each_batch_pairs_inputs_labels_and_weights(seed, row_count, batch_size, member_count, is_cooling):
    random = np.random.default_rng(seed)
    schema = Schema("regression", {"x": "number"}, metric="rmse")
    values = random.normal(size=(2, row_count))
    splits = [Rows(schema, pd.DataFrame({"x": x}), x, weights=np.exp(x)) for x in values]
    experiment = Experiment(
        dataset="d", model="mlp", seed=seed, network={"members": member_count}, training={"batch_size": batch_size}
    )
    data = TrainingData(splits).prepare_subset(experiment.feature_config, "train")[0]
    batches = create_batches(experiment, data.features, data.train)
    if is_cooling:
        batches = batches.extend_with_valid(data.valid, start_step=2)

    steps = batches.build_steps(2, np.ones(9), np.zeros(9))
    steps.validate(member_count)
    labels = data.features.task.compute_scores(steps.labels.ravel())
    expected_inputs = data.features.get_batch(data.features.transform(pd.DataFrame({"x": labels})), slice(None))
    assert steps.inputs[:, 0] == pytest.approx(expected_inputs[:, 0], abs=1e-3)
    assert steps.weights.ravel() == pytest.approx(np.exp(labels) / np.exp(values[0]).mean(), rel=1e-3)


def assert_every_member_trains(framework, batch_size, member_count):
    network = {"hidden": [4], "members": member_count, "activation": "tanh"}
    harness = LoopHarness(framework, network=network, training={"batch_size": batch_size, "optimizer": "sgd"})
    harness.train_steps(0, 1)
    *_, head_bias = harness.backend.export_weights().values()  # which starts at zero
    assert head_bias.reshape(member_count, -1).any(axis=1).all()


@settings(max_examples=20)
@given(batch_size=st.integers(1, 20), member_count=st.integers(1, 16))
@pytest.mark.slow
def test_one_step_trains_every_member_in_pytorch(batch_size, member_count):
    assert_every_member_trains("torch", batch_size, member_count)


@pytest.mark.slow
def test_one_step_trains_every_member_in_tensorflow():
    assert_every_member_trains("tensorflow", batch_size=3, member_count=8)


def test_steps_that_break_an_invariant_are_refused():
    steps = LoopHarness("torch", training={"batch_size": 4}).build_steps(0, 2)
    with pytest.raises(RuntimeError, match="members untrained"):
        steps.validate(min_batch_size=8)
    with pytest.raises(RuntimeError, match="7 rows of inputs for 8 labels"):
        replace(steps, inputs=steps.inputs[1:]).validate(min_batch_size=1)


def train_on_passengers(experiment):
    make_passenger_table(300).to_csv("raw/t.csv", index=False)
    run_stages(f"datasets: {{d: {{train: raw/t.csv, target: Kept}}}}\nexperiments: {{e: {{dataset: d, {experiment}}}}}")


@pytest.mark.slow
def test_network_whose_state_is_not_restored_is_refused(study_directory):
    Path("custom/mine.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, inputs, outputs):\n"
        "        super().__init__(inputs, outputs)\n"
        "        self.step_count = 0\n"
        "    def forward(self, rows):\n"
        "        self.step_count += self.training\n"
        "        return super().forward(rows) * (1 + self.step_count) ** 2\n"
    )
    with pytest.raises(StopwellError, match="once restored"):
        train_on_passengers("model: 'mine:Net', stopping: {policy: classic, max_epochs: 8}")


@pytest.mark.parametrize("extra_settings", ["seeds: 1", "folds: 2"])
@pytest.mark.slow
def test_stored_weights_must_reproduce_the_held_out_loss(study_directory, extra_settings):
    train_on_passengers(f"model: mlp, network: {{hidden: [8]}}, stopping: {{effort: 0.05}}, {extra_settings}")
    directory = PATHS.get_model_directory("e")
    verify_stored_model(directory)

    member = Record.load(directory).members[0]
    file = directory / (member.scored_weights or member.weights)
    write_arrays(file, {name: np.zeros_like(array) for name, array in read_arrays(file)[0].items()})
    with pytest.raises(StopwellError, match="where training measured"):
        verify_stored_model(directory)


@pytest.mark.parametrize(("has_bf16", "expected"), [(False, "fp32"), (True, "bf16")])
def test_bf16_model_predicts_in_the_precision_that_the_cpu_has(monkeypatch, has_bf16, expected):
    monkeypatch.setattr("stopwell.models.backends.base.has_bf16_cpu", lambda: has_bf16)
    monkeypatch.setattr("stopwell.models.backends.torch.select_device", lambda: "cpu")
    backend = LoopHarness("torch", training={"precision": "bf16"}).backend
    assert backend.precision == "bf16"
    assert TorchBackend(replace(backend.spec, seed=None)).precision == expected


def test_cpu_has_no_bf16_where_onednn_is_limited_to_older_instructions(monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    assert not has_bf16_cpu.__wrapped__()
