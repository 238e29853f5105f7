"""The adapters in hand-written PyTorch loops and in Keras, on real data."""

import copy

import keras
import numpy as np
import pytest
import torch
from scipy import sparse
from torch import nn

from helpers import load_splits
from stopwell import KerasAutoStopping, KerasStopping, Patience, StopwellError, TorchAutoStopping, TorchStopping
from stopwell.data.columns.image import get_pixels
from stopwell.metrics.calibration import fit_temperature
from stopwell.metrics.scoring import compute_classification_metrics


def load_digits_split(name):
    rows = load_splits("digits")[name]
    return get_pixels(rows.inputs["pixels"]).reshape(-1, 64).astype(np.float32) / 16, rows.labels.astype(np.int64)


X, Y = load_digits_split("train")
X_VALID, Y_VALID = load_digits_split("valid")
BATCHES = list(zip(torch.tensor(X).split(64), torch.tensor(Y).split(64), strict=True))


def create_torch_training(*hidden_layers, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 32), *hidden_layers, nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    stopper = TorchAutoStopping(model, optimizer, lambda: (model(torch.tensor(X_VALID)), Y_VALID), **options)
    return model, optimizer, stopper


def train_on_batch(model, optimizer, x, y):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()


def test_loop_stops_on_a_plateau_with_the_best_weights(capsys):
    model, optimizer, stopper = create_torch_training(nn.BatchNorm1d(32), nn.Dropout(0.2))
    for x, y in stopper.batches(BATCHES):
        assert model.training
        train_on_batch(model, optimizer, x, y)
    logits = model.eval()(torch.tensor(X_VALID)).detach().numpy()
    metrics = compute_classification_metrics(logits / stopper.temperature, Y_VALID)
    assert stopper.outcome.stop_reason == "plateau"
    assert metrics["loss"] == stopper.outcome.best_value
    assert metrics["accuracy"] > 0.9
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert stopper.outcome.explanation in capsys.readouterr().out


def test_optimizer_steps_at_the_cooled_rate():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    stopper = TorchAutoStopping(model, optimizer, lambda: model.bias.sum(), max_steps=24)
    updates = []
    for _ in stopper.batches([0]):
        before = model.bias.item()
        model.bias.grad = torch.ones(1)
        optimizer.step()
        updates.append(before - model.bias.item())
    assert updates == pytest.approx([1] * 21 + [0.75, 0.5, 0.25], abs=1e-4)


@pytest.mark.slow
def test_loop_resumes_from_any_step():
    model, optimizer, stopper = create_torch_training(max_epochs=5)
    checkpoints = []
    for x, y in stopper.batches(BATCHES[:1], steps_per_epoch=10):
        checkpoints.append(copy.deepcopy([component.state_dict() for component in (model, optimizer, stopper)]))
        train_on_batch(model, optimizer, x, y)
    for checkpoint in checkpoints[3::11]:
        resumed_model, resumed_optimizer, resumed_stopper = create_torch_training(max_epochs=5)
        for component, state in zip((resumed_model, resumed_optimizer, resumed_stopper), checkpoint, strict=True):
            component.load_state_dict(state)
        for x, y in resumed_stopper.batches(BATCHES[:1], steps_per_epoch=10):
            train_on_batch(resumed_model, resumed_optimizer, x, y)
        assert resumed_stopper.outcome == stopper.outcome
        assert torch.equal(resumed_model[0].weight, model[0].weight)


def test_second_fit_starts_clean():
    model, optimizer, stopper = create_torch_training(max_steps=30)
    initial_states = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    results = []
    for _ in range(2):
        for component, state in zip((model, optimizer), copy.deepcopy(initial_states), strict=True):
            component.load_state_dict(state)
        assert len([train_on_batch(model, optimizer, x, y) for x, y in stopper.batches(BATCHES)]) == 30
        results.append((stopper.outcome, stopper.curve, stopper.temperature, model[0].weight.tolist()))
    assert results[0] == results[1]


def test_interrupted_loop_restores_the_best_weights():
    model = nn.Linear(1, 1)
    with pytest.raises(KeyboardInterrupt), TorchStopping(model) as stopper:
        for value in (1.0, 2.0):
            nn.init.constant_(model.bias, value)
            stopper.check(valid_loss=value)
        raise KeyboardInterrupt
    assert model.bias.item() == 1


def test_torch_adapters_reject_misuse():
    model, _, stopper = create_torch_training()
    with pytest.raises(TypeError, match=r"give_back in batches\(\)"):
        create_torch_training(give_back=True)
    with pytest.raises(StopwellError, match="inside `with"):
        TorchStopping(model).check(valid_loss=1)
    with pytest.raises(StopwellError, match="steps_per_epoch"):
        list(stopper.batches(iter(BATCHES)))
    with pytest.raises(StopwellError, match="more than once"):
        list(stopper.batches(iter(BATCHES), steps_per_epoch=18))
    with pytest.raises(StopwellError, match="cannot resume"), TorchStopping(model) as other:
        other.load_state_dict(stopper.state_dict())


def build_keras_model(outputs, loss, activation=None, hidden_layers=(), learning_rate=0.01, **options):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(32, activation="relu")
    model = keras.Sequential(
        [keras.Input((64,)), hidden, *hidden_layers, keras.layers.Dense(outputs, activation=activation)]
    )
    model.compile(keras.optimizers.Adam(learning_rate), loss, **options)
    return model


@pytest.mark.slow
def test_keras_stops_on_a_plateau_with_the_best_weights():
    hidden_layers = [keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
    model = build_keras_model(10, "sparse_categorical_crossentropy", "softmax", hidden_layers)
    stopper = KerasAutoStopping([X_VALID, Y_VALID], train_inputs=X)
    history = model.fit(X, Y, batch_size=64, epochs=1000, verbose=0, callbacks=[stopper])
    metrics = compute_classification_metrics(np.log(model.predict_on_batch(X_VALID)) / stopper.temperature, Y_VALID)
    assert stopper.outcome.stop_reason == "plateau"
    assert len(history.epoch) == np.ceil(stopper.outcome.stopped_epoch)
    assert metrics["loss"] == pytest.approx(stopper.outcome.best_value, rel=1e-4)
    assert metrics["accuracy"] > 0.9
    assert model.optimizer.learning_rate.numpy() == np.float32(0.01)


@pytest.mark.parametrize(
    ("outputs", "loss", "activation", "encode"),
    [
        (10, keras.losses.CategoricalCrossentropy(from_logits=True), None, lambda y: np.eye(10)[y]),
        (1, "binary_crossentropy", "sigmoid", lambda y: y == 0),
    ],
)
@pytest.mark.slow
def test_keras_classifier_is_calibrated(outputs, loss, activation, encode):
    model = build_keras_model(outputs, loss, activation, steps_per_execution=4)
    stopper = KerasAutoStopping([(X_VALID, encode(Y_VALID))], monitor="val_accuracy")
    model.fit(X, encode(Y), batch_size=64, epochs=4, verbose=0, callbacks=[stopper])
    assert (stopper.outcome.stop_reason, stopper.outcome.stopped_epoch) == ("max_epochs", 4)
    assert stopper.outcome.best_value > 0.85
    predictions = model.predict_on_batch(X_VALID)
    logits = np.hstack([0 * predictions, np.log(predictions / (1 - predictions))]) if outputs == 1 else predictions
    labels = (Y_VALID == 0).astype(int) if outputs == 1 else Y_VALID
    assert stopper.temperature == pytest.approx(fit_temperature(logits, labels), rel=0.01)
    assert abs(stopper.temperature - 1) > 0.02


@pytest.mark.slow
def test_keras_regression_monitors_its_compiled_loss_and_resumes(tmp_path):
    def fit_model(model, stopper, initial_epoch, *callbacks):
        model.fit(X, Y * 1.5, 64, 6, 0, [stopper, *callbacks], shuffle=False, initial_epoch=initial_epoch)

    def save_checkpoint(epoch, _):
        stopper.save(tmp_path / f"{epoch + 1}.safetensors")
        model.save(tmp_path / f"{epoch + 1}.keras")

    model = build_keras_model(1, "mse")
    stopper = KerasAutoStopping((X_VALID, Y_VALID * 1.5))
    fit_model(model, stopper, 0, keras.callbacks.LambdaCallback(on_epoch_end=save_checkpoint))
    assert model.evaluate(X_VALID, Y_VALID * 1.5, verbose=0) == pytest.approx(stopper.outcome.best_value, rel=1e-4)

    resumed = KerasAutoStopping((X_VALID, Y_VALID * 1.5))
    resumed.load(tmp_path / "3.safetensors")
    fit_model(keras.models.load_model(tmp_path / "3.keras"), resumed, 3)
    assert resumed.outcome == stopper.outcome


@pytest.mark.slow
def test_keras_epochs_without_validation_do_not_count():
    model = build_keras_model(1, "mse", learning_rate=0.0)
    stopper = KerasStopping(Patience(2))
    model.fit(
        X[:8], Y[:8], epochs=20, verbose=0, validation_data=(X[:8], Y[:8]), validation_freq=3, callbacks=[stopper]
    )
    assert (stopper.outcome.stopped_epoch, stopper.outcome.best_epoch) == (9, 3)


@pytest.mark.parametrize(
    ("options", "stopper", "message"),
    [
        ({"hidden_layers": [keras.layers.BatchNormalization()]}, KerasAutoStopping((X, Y)), "train_inputs"),
        ({}, KerasAutoStopping(), "validation_data"),
        ({}, KerasStopping(), "validation_data"),
        ({}, KerasStopping(monitor="accuracy"), "unknown metric 'accuracy'"),
    ],
)
@pytest.mark.slow
def test_keras_rejects_invalid_settings(options, stopper, message):
    with pytest.raises(StopwellError, match=message):
        build_keras_model(1, "mse", **options).fit(X[:8], Y[:8], epochs=3, verbose=0, callbacks=[stopper])


def test_lazy_layers_train():
    model = nn.Sequential(nn.LazyLinear(32), nn.LazyBatchNorm1d(), nn.ReLU(), nn.Linear(32, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    stopper = TorchAutoStopping(model, optimizer, lambda: (model(torch.tensor(X_VALID)), Y_VALID), max_epochs=4)
    for x, y in stopper.batches(BATCHES):
        train_on_batch(model, optimizer, x, y)
    assert stopper.curve[-1]["valid_accuracy"] > 0.9


def compute_focal_loss(logits, labels):
    losses = nn.functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


class FocalLoss(nn.Module):
    forward = staticmethod(compute_focal_loss)


@pytest.mark.parametrize(
    ("loss", "encode"),
    [
        (nn.CrossEntropyLoss(ignore_index=3, weight=torch.arange(1.0, 11)), lambda y: y),
        (FocalLoss(), lambda y: y),
        (nn.L1Loss(), lambda y: nn.functional.one_hot(y, 10).float()),
        (nn.BCEWithLogitsLoss(pos_weight=torch.full([10], 3.0)), lambda y: nn.functional.one_hot(y, 10).float()),
    ],
)
def test_outputs_are_scored_by_the_training_loss(loss, encode):
    model, optimizer, _ = create_torch_training()

    def run_validation():
        return model(torch.tensor(X_VALID)), encode(torch.tensor(Y_VALID))

    stopper = TorchAutoStopping(model, optimizer, run_validation, max_epochs=2)
    for x, y in stopper.batches(BATCHES):
        optimizer.zero_grad()
        loss(model(x), encode(y)).backward()
        optimizer.step()
    assert stopper.outcome.best_value == pytest.approx(loss(*run_validation()).item(), 1e-5)
    assert stopper.temperature == 1


def test_uninferable_loss_is_rejected():
    model, optimizer, stopper = create_torch_training()
    with pytest.raises(StopwellError, match="return that loss"):
        for x, y in stopper.batches(BATCHES):
            compute_focal_loss(model(x), y).backward()
            optimizer.step()


def test_unfrozen_and_gradient_free_weights_are_restored():
    model = nn.ModuleDict({name: nn.Linear(200, 200) for name in ("student", "teacher", "unfrozen")})
    for name in ("teacher", "unfrozen"):
        model[name].requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    with TorchStopping(model) as stopper:
        for value in (1, 2):
            model["unfrozen"].requires_grad_(value == 2)
            model["unfrozen"](model["student"](torch.ones(200))).sum().backward()
            optimizer.step()
            model["teacher"].weight.data += 1
            if value == 1:
                best_state = copy.deepcopy(model.state_dict())
            stopper.check(valid_loss=value)
    assert all(torch.equal(best_state[name], tensor) for name, tensor in model.state_dict().items())


def test_multiplicative_scheduler_is_not_cooled_twice():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    rates = []
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    for _ in TorchAutoStopping(model, optimizer, lambda: model.bias.sum(), max_steps=24).batches([0]):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert rates[20:] == pytest.approx([0.99**20, *(0.99**21 * remaining / 4 for remaining in (3, 2, 1))])


@pytest.mark.slow
def test_keras_averages_an_unbuilt_model_and_updates_batch_norm_without_dropout():
    batch_norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.layers.Dropout(0.5), batch_norm, keras.layers.Dense(10, activation="softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    stopper = KerasAutoStopping(train_inputs=X, max_steps=24)
    model.fit(X, Y, validation_data=(X_VALID, Y_VALID), epochs=9, verbose=0, callbacks=[stopper])
    assert batch_norm.moving_variance.numpy().mean() == pytest.approx(X.var(axis=0).mean(), rel=0.05)
    assert len(stopper._model_handle.weights._average) == len(model.trainable_weights)


@pytest.mark.slow
def test_keras_monitors_added_losses_on_sparse_data():
    x, x_valid = sparse.csr_matrix(X), sparse.csr_matrix(X_VALID)
    model = build_keras_model(1, "mse", hidden_layers=[keras.layers.Dense(8, activity_regularizer="l2")])
    stopper = KerasAutoStopping((x_valid, Y_VALID), max_steps=24)
    model.fit(x, Y, epochs=9, verbose=0, callbacks=[stopper])
    assert stopper.outcome.best_value == pytest.approx(model.evaluate(X_VALID, Y_VALID, 256, verbose=0), rel=1e-4)


@pytest.mark.slow
def test_keras_ignores_masked_padding():
    generator = np.random.default_rng(0)
    tokens = generator.integers(1, 40, (260, 12)) * (np.arange(12) < generator.integers(2, 6, (260, 1)))
    tags = (tokens % 3 + 1) * (tokens > 0)
    model = keras.Sequential([keras.layers.Embedding(40, 8, mask_zero=True), keras.layers.Dense(4, "softmax")])
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    stopper = KerasAutoStopping((tokens[200:], tags[200:]))
    model.fit(tokens[:200], tags[:200], epochs=6, verbose=0, callbacks=[stopper])
    assert stopper.curve[-1]["valid_accuracy"] > 0.95
    assert stopper.outcome.best_value < 0.01
