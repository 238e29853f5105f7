"""The contract that both neural backends satisfy."""

from dataclasses import replace

import numpy as np
import pytest

from helpers import LoopHarness, arrays_equal
from stopwell.metrics.scoring import compute_classification_metrics

SMALL_CNN = {"stem": 8, "blocks": [[8]], "hidden": [16], "dropout": 0.1, "block_dropout": 0.1}
AUGMENT = {"rotate": 10, "zoom": 0.1, "shift": 0.05}
NETWORKS = {
    "mlp": {"source": "digits", "network": {"hidden": [32], "batch_norm": True, "activation": "gelu"}},
    "cnn": {"source": "digits", "model": "cnn", "network": SMALL_CNN, "augment": AUGMENT},
    "plain": {"source": "digits", "model": "rnn", "network": {"cell": "plain", "hidden": [24, 24]}},
    "gru": {"source": "digits", "model": "rnn", "network": {"cell": "gru", "hidden": [24]}},
    "lstm": {"source": "digits", "model": "rnn", "network": {"cell": "lstm", "hidden": [24]}},
    "sparse": {"source": "topics", "network": {"hidden": [8]}},
    "few words": {"source": "topics", "network": {"hidden": []}, "text": {"max_words": 100, "weighting": "presence"}},
    "bf16": {"source": "digits", "model": "cnn", "network": SMALL_CNN, "training": {"precision": "bf16"}},
}


@pytest.fixture(params=["torch", pytest.param("tensorflow", marks=pytest.mark.slow)])
def framework(request):
    return request.param


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
def test_network_learns_and_reloads_exactly(framework, name):
    harness = LoopHarness(framework, **NETWORKS[name])
    losses = harness.train_steps(0, 50 if name == "bf16" else 90)
    features = harness.batches.features
    assert losses[-1] < losses[0] / 2
    assert harness.compute_accuracy() > 0.8
    assert features.is_sparse == (name == "sparse")
    assert harness.backend.summarize_layers()[-1].output_shape == (len(features.schema.classes),)

    reloaded = LoopHarness(framework, seed=1, **NETWORKS[name]).backend
    reloaded.load_weights(harness.backend.export_weights())
    assert np.array_equal(reloaded.predict(harness.valid.inputs), harness.backend.predict(harness.valid.inputs))


def test_weights_are_independent_of_step_grouping_and_validation(framework):
    single_call = LoopHarness(framework, **NETWORKS["cnn"])
    single_call.backend.train(single_call.build_steps(0, 12))

    interrupted = LoopHarness(framework, **NETWORKS["cnn"])
    for first_step, step_count in ((0, 1), (1, 9), (10, 2)):
        interrupted.backend.train(interrupted.build_steps(first_step, step_count))
        live_weights = interrupted.backend.weights.get()
        interrupted.backend.update_batch_norm(interrupted.batches.sample_batches())
        interrupted.compute_accuracy()
        interrupted.backend.weights.set(live_weights)
    assert arrays_equal(single_call.backend.export_weights(), interrupted.backend.export_weights())


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "sgd", "adagrad", "rmsprop"])
def test_optimizer_state_resumes_exactly(optimizer):
    training = {"optimizer": optimizer, "momentum": 0.9 if optimizer == "sgd" else 0.0}
    original = LoopHarness("torch", network={"hidden": [5]}, training=training)
    original.train_steps(0, 3)
    resumed = LoopHarness("torch", network={"hidden": [5]}, training=training)
    resumed.backend.set_state({name: array.copy() for name, array in original.backend.get_state().items()})
    assert np.array_equal(resumed.train_steps(3, 4), original.train_steps(3, 4))


def test_moving_average_follows_the_ema_rates(framework):
    harness = LoopHarness(framework, network={"hidden": []})
    weights = harness.backend.weights
    expected = harness.backend.export_weights()
    weights.set_average(weights.get())
    for step, ema_rate in enumerate([0.5, 0, 0.25]):
        harness.backend.train(replace(harness.build_steps(step, 1), ema_rates=np.array([ema_rate])))
        live_weights = harness.backend.export_weights()
        expected = {name: value + ema_rate * (live_weights[name] - value) for name, value in expected.items()}
    for name, value in weights.get_average().items():
        assert np.asarray(value) == pytest.approx(expected[name], abs=1e-6)


def test_batch_norm_statistics_match_the_batches(framework):
    harness = LoopHarness(framework, network={"hidden": [5], "batch_norm": True})
    batch = harness.batches.inputs.dense + 3
    harness.backend.update_batch_norm([batch, batch])
    arrays = harness.backend.export_weights()
    kernel = arrays["0.weight"].T if framework == "torch" else arrays["0.kernel"]
    mean = next(array for name, array in arrays.items() if "mean" in name)
    variance = next(array for name, array in arrays.items() if "var" in name)
    assert mean == pytest.approx((batch @ kernel).mean(axis=0), abs=1e-4)
    assert variance == pytest.approx((batch @ kernel).var(axis=0), rel=0.02)


def build_equal_linear_models(**settings):
    """Return a PyTorch and a TensorFlow harness whose single layers have equal weights."""
    torch_harness = LoopHarness("torch", network={"hidden": []}, **settings)
    tensorflow_harness = LoopHarness("tensorflow", network={"hidden": []}, **settings)
    weight, bias = torch_harness.backend.export_weights().values()
    tensorflow_harness.backend.load_weights({"0.kernel": weight.T, "1.bias": bias})
    return torch_harness, tensorflow_harness


@pytest.mark.slow
@pytest.mark.parametrize(
    "training",
    [
        {"optimizer": "adamw", "weight_decay": 0.5, "label_smoothing": 0.1},
        {"optimizer": "adam"},
        {"optimizer": "muon", "weight_decay": 0.5},
        {"optimizer": "sgd", "momentum": 0.9, "clip_norm": 0.3},
        {"optimizer": "adagrad"},
        {"optimizer": "rmsprop"},
    ],
    ids=lambda training: training["optimizer"],
)
def test_optimizer_takes_the_same_steps_in_both_frameworks(training):
    torch_harness, tensorflow_harness = build_equal_linear_models(training=training)
    torch_losses = torch_harness.train_steps(0, 30, rate=0.05)
    assert torch_losses[-1] < torch_losses[0]
    assert torch_losses == pytest.approx(tensorflow_harness.train_steps(0, 30, rate=0.05), rel=1e-3)


def test_l2_adds_squared_kernels_to_the_training_loss(framework):
    unpenalized = LoopHarness(framework, network={"hidden": [5], "l2": 0})
    penalized = LoopHarness(framework, network={"hidden": [5], "l2": 0.03})
    sum_of_squares = sum((array**2).sum() for array in unpenalized.backend.export_weights().values())  # biases are 0
    penalty = penalized.train_steps(0, 1)[0] - unpenalized.train_steps(0, 1)[0]
    assert penalty == pytest.approx(0.03 * sum_of_squares, rel=1e-4)


@pytest.mark.slow
def test_augmentation_is_the_same_in_both_frameworks():
    augment = {"rotate": 40, "zoom": 0.2, "shift": 0.2}
    torch_harness, tensorflow_harness = build_equal_linear_models(source="digits", augment=augment)
    steps = torch_harness.build_steps(0, 1, rate=0)
    loss = torch_harness.backend.train(steps)["loss"][0]
    assert loss == pytest.approx(tensorflow_harness.backend.train(steps)["loss"][0], rel=1e-4)

    unaugmented_outputs = torch_harness.backend.predict(steps.inputs)
    assert loss != pytest.approx(compute_classification_metrics(unaugmented_outputs, steps.labels[0])["loss"], rel=1e-3)


@pytest.mark.slow
def test_layer_shapes_are_the_same_in_both_frameworks():
    def list_layer_sizes(framework):
        layers = LoopHarness(framework, "digits", "cnn").backend.summarize_layers()
        return [(layer.output_shape, layer.parameter_count) for layer in layers]

    assert list_layer_sizes("torch") == list_layer_sizes("tensorflow")


def test_tanh_recurrence_gradient_matches_finite_differences():
    import torch

    from stopwell.models.backends.torch_layers import TanhRecurrence

    torch.manual_seed(0)
    shapes = ((5, 3, 2), (4, 2), (4, 4), (4,))
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(TanhRecurrence.apply, inputs)


def test_sparse_product_gradient_matches_finite_differences():
    import torch

    from stopwell.models.backends.torch_layers import SparseProduct

    torch.manual_seed(0)
    kernel = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    indices = torch.tensor([3, 0, 3, 1])
    row_offsets = torch.tensor([0, 2, 2, 4])  # the second row is empty
    values = torch.rand(4, dtype=torch.float64)
    assert torch.autograd.gradcheck(SparseProduct.apply, (kernel, indices, row_offsets, values))
