"""The model and its checkpoints reproduce the value that a stopper reports, and no existing checkpoint is lost."""

import copy
from importlib import import_module
from pathlib import Path

import keras
import numpy as np
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import stopwell
from framework_runs import (
    FIT_FUNCTIONS,
    QUIET_LIGHTNING,
    X_VALID,
    Y_VALID,
    FitConfig,
    Net,
    X,
    Y,
    create_loaders,
    create_trainer_datasets,
    fit_lightning,
    load_trainer_checkpoint,
    record_end_events,
)
from stopwell.metrics.classification import compute_log_losses

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
POLICIES = pytest.mark.parametrize("is_auto", [True, False], ids=["auto", "classic"])
PACKAGES = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
POLICIES_IN_PACKAGES = pytest.mark.parametrize(
    ("is_auto", "package"), [(True, "pytorch_lightning"), (False, "lightning.pytorch")]
)


def assert_reproduces_outcome(logits, stopper):
    loss = compute_log_losses(logits / getattr(stopper, "temperature", 1), Y_VALID).mean()
    assert stopper.outcome.best_value == pytest.approx(loss, rel=1e-3)
    assert stopper.outcome.unreproduced_value is None


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def clear_weights(model):
    for parameter in model.parameters():
        parameter.data.zero_()


class ZeroingCallback(transformers.TrainerCallback):
    def on_train_end(self, args, state, control, model=None, **kwargs):
        clear_weights(model)


def create_interfering_callbacks(framework):
    """Return callbacks that swap other weights into the model for validation, or at the end of the fit."""
    match framework:
        case "lightning":
            return [EMAWeightAveraging(decay=0.9), LambdaCallback(on_train_end=lambda _, module: clear_weights(module))]
        case "trainer":
            return [ZeroingCallback()]
        case "keras":
            return [keras.callbacks.EarlyStopping("loss", patience=99, mode="max", restore_best_weights=True)]
    return []


@pytest.mark.parametrize("framework", FIT_FUNCTIONS)
@POLICIES
@pytest.mark.parametrize("interferes", [True, False], ids=["interfering callbacks", "batch norm"])
def test_model_and_checkpoint_reproduce_the_reported_value(framework, is_auto, interferes, tmp_path):
    if interferes:
        config = FitConfig(tmp_path, epochs=5, learning_rate=0.3, callbacks=create_interfering_callbacks(framework))
    else:
        config = FitConfig(tmp_path, epochs=3, has_batch_norm=True)
    result = FIT_FUNCTIONS[framework](is_auto, config)
    assert_reproduces_outcome(result.logits, result.stopper)
    if result.load_best_logits:
        assert_reproduces_outcome(result.load_best_logits(), result.stopper)


@POLICIES
def test_pytorch_lightning_checkpoint_holds_the_best_weights(is_auto, tmp_path):
    config = FitConfig(tmp_path, learning_rate=0.3)
    result = fit_lightning(is_auto, config, package="pytorch_lightning")
    assert_reproduces_outcome(result.load_best_logits(), result.stopper)


def train_with_validation(validate):
    """Return the stopper of a loop whose first check is its best. `validate` gets the model and a lagging copy."""
    model = torch.nn.Linear(1, 1, bias=False)
    lagging = copy.deepcopy(model)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    stopper = stopwell.TorchAutoStopping(model, optimizer, lambda: validate(model, lagging), max_steps=45)
    for _ in stopper.batches([0]):
        model.weight.grad = -torch.ones(1, 1)
        optimizer.step()
        lagging.load_state_dict(model.state_dict())
    return stopper, lagging


def test_unreproduced_value_is_corrected():
    with pytest.warns(UserWarning, match="state that the stopper cannot restore"):
        stopper, lagging = train_with_validation(lambda model, lagging: lagging.weight.sum())
    assert stopper.outcome.best_value == lagging.weight.item()
    assert stopper.outcome.unreproduced_value == stopper.curve[0]["valid_loss"] == pytest.approx(3)
    assert "their check gave 3, which the restored weights do not reproduce" in stopper.outcome.explanation


def test_stochastic_validation_is_not_a_mismatch():
    torch.manual_seed(0)
    stopper, _ = train_with_validation(lambda model, _: model.weight.sum() + torch.rand(()))
    assert stopper.outcome.best_value == stopper.curve[0]["valid_loss"]


def fit_ranked_module(package, stopper, checkpoint_options, directory, valid_loaders=None, **options):
    """Return the trainer and the module. The module also logs `val_rank`, which is highest in the first epoch."""
    lightning = import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(*batch)["loss"]

        def validation_step(self, batch, index, dataloader_idx=0):
            self.log("val_loss", self.net(*batch)["loss"])
            self.log("val_rank", -self.net.head[0].weight.norm())

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    callbacks = [lightning.callbacks.ModelCheckpoint(directory, **keywords) for keywords in checkpoint_options]
    trainer = lightning.Trainer(max_epochs=4, accelerator="cpu", callbacks=[stopper, *callbacks], **QUIET_LIGHTNING)
    train, valid = create_loaders()
    module = Module()
    trainer.fit(module, train, valid_loaders or valid, **options)
    return trainer, module


def create_lightning_stopper(is_auto, *rules, **options):
    return (stopwell.LightningAutoStopping if is_auto else stopwell.LightningStopping)(*rules, **options)


def load_rank(path):
    return -torch.load(path)["state_dict"]["net.head.0.weight"].norm().item()


BY_RANK = {"monitor": "val_rank", "mode": "max"}


@POLICIES_IN_PACKAGES
def test_lightning_monitors_the_checkpoint_metric(package, is_auto, tmp_path):
    stopper = create_lightning_stopper(is_auto)
    trainer, module = fit_ranked_module(package, stopper, [BY_RANK], tmp_path)
    checkpoint = trainer.checkpoint_callback
    assert stopper.outcome.monitor.endswith("_rank")
    assert stopper.outcome.best_epoch < 4
    assert stopper.outcome.best_value == pytest.approx(-module.net.head[0].weight.norm().item())
    assert load_rank(checkpoint.best_model_path) == pytest.approx(stopper.outcome.best_value)
    assert checkpoint.best_model_score.item() == pytest.approx(stopper.outcome.best_value)


@PACKAGES
def test_lightning_checkpoints_survive_another_monitor_and_a_second_run(package, tmp_path):
    checkpoint_options = [BY_RANK | {"save_last": "link"}]
    trainer, module = fit_ranked_module(
        package, stopwell.LightningStopping(monitor="val_loss"), checkpoint_options, tmp_path
    )
    checkpoint = trainer.checkpoint_callback
    assert load_rank(checkpoint.best_model_path) == pytest.approx(checkpoint.best_model_score.item())
    final_rank = -module.net.head[0].weight.norm().item()
    assert (
        load_rank(checkpoint.last_model_path)
        == load_rank(tmp_path / "kept.ckpt")
        == final_rank
        < checkpoint.best_model_score
    )
    before = read_files(tmp_path)
    fit_ranked_module(package, stopwell.LightningAutoStopping(), [{"save_last": True}], tmp_path)
    assert before.items() < read_files(tmp_path).items()


def test_lightning_rejects_several_metrics_unless_one_is_the_loss(tmp_path):
    checkpoint_options = [BY_RANK, {"monitor": "val_rank", "mode": "min"}]
    with pytest.raises(stopwell.StopwellError, match=r"val_rank \(max\), val_rank \(min\).*`monitor`"):
        fit_ranked_module("lightning.pytorch", stopwell.LightningStopping(), checkpoint_options, tmp_path)
    for checkpoint_options in (
        [BY_RANK, {"monitor": "val_loss"}],
        [{"monitor": "step", "mode": "max", "save_top_k": 2}],
    ):
        stopper = stopwell.LightningStopping()
        fit_ranked_module("lightning.pytorch", stopper, checkpoint_options, tmp_path)
        assert stopper.outcome.monitor == "val_loss"


@POLICIES
def test_threshold_or_resumed_state_fixes_the_monitor(is_auto, tmp_path):
    stopper = create_lightning_stopper(is_auto, stopwell.Target(0.01))
    fit_ranked_module("lightning.pytorch", stopper, [BY_RANK], tmp_path)
    assert stopper.outcome.monitor.endswith("_loss")
    checkpoint_options = [{"filename": "{epoch}", "save_top_k": -1}]
    fit_ranked_module("lightning.pytorch", create_lightning_stopper(is_auto), checkpoint_options, tmp_path)
    resumed = create_lightning_stopper(is_auto)
    fit_ranked_module("lightning.pytorch", resumed, [BY_RANK], tmp_path, ckpt_path=tmp_path / "epoch=2.ckpt")
    assert resumed.outcome.monitor.endswith("_loss")


@POLICIES_IN_PACKAGES
def test_lightning_monitors_the_first_validation_loader(package, is_auto, tmp_path):
    shifted = DataLoader(TensorDataset(torch.tensor(X_VALID[:90]) + 2, torch.tensor(Y_VALID[:90])), 64)
    stopper = create_lightning_stopper(is_auto)
    with record_end_events() as events:
        _, module = fit_ranked_module(package, stopper, [{}], tmp_path, [create_loaders()[1], shifted])
    assert_reproduces_outcome(module.net.compute_valid_logits(), stopper)
    assert len(events[0].rows().keys) == len(Y_VALID)


class AuxiliaryNet(Net):
    """Its loss has a second cross-entropy over as many classes, from another head."""

    def __init__(self):
        super().__init__()
        self.auxiliary = torch.nn.Linear(64, 10)

    def forward(self, x, labels=None):
        outputs = super().forward(x, labels)
        if labels is not None:
            outputs["loss"] = outputs["loss"] + 0.003 * functional.cross_entropy(self.auxiliary(x), labels)
        return outputs


def create_trainer(stopper, directory, net=None, has_several_datasets=False, **options):
    """The Trainer's metric `rank` is highest in the first epoch."""
    net = net or Net()
    train, valid = create_trainer_datasets()
    common = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "per_device_eval_batch_size": 100}
    schedule = {"num_train_epochs": 4, "per_device_train_batch_size": 64, "learning_rate": 0.02}
    arguments = transformers.TrainingArguments(directory, **common, **schedule, **options)
    trainer = transformers.Trainer(
        net,
        arguments,
        train_dataset=train,
        eval_dataset={"small": valid[:20], "whole": valid} if has_several_datasets else valid,
        compute_metrics=lambda result: {"rank": -float(np.abs(result.predictions).mean())},
        callbacks=[stopper],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def load_trainer_rank(checkpoint):
    return -np.abs(load_trainer_checkpoint(checkpoint).compute_valid_logits()).mean()


EVERY_EPOCH = {
    "eval_strategy": "epoch",
    "save_strategy": "epoch",
    "save_total_limit": 1,
    "load_best_model_at_end": True,
}


@POLICIES
@pytest.mark.parametrize("metric", ["rank", "eval_whole_rank"])
def test_trainer_monitors_metric_for_best_model(is_auto, metric, tmp_path):
    stopper = stopwell.TrainerAutoStopping() if is_auto else stopwell.TrainerStopping()
    trainer = create_trainer(stopper, tmp_path, None, "whole" in metric, metric_for_best_model=metric, **EVERY_EPOCH)
    trainer.train()
    rank = -np.abs(trainer.model.compute_valid_logits()).mean()
    assert stopper.outcome.best_epoch < 4
    assert stopper.outcome.best_value == pytest.approx(rank, rel=1e-5)
    assert trainer.state.best_metric == pytest.approx(rank, rel=1e-5)
    assert load_trainer_rank(trainer.state.best_model_checkpoint) == pytest.approx(rank, rel=1e-5)
    assert sum(f"eval_{metric.removeprefix('eval_')}" in entry for entry in trainer.state.log_history) == 4
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-8"]


def test_trainer_best_checkpoint_survives_another_monitor(tmp_path):
    for directory in ("_kept", "_kept-2"):
        stopper = stopwell.TrainerStopping(monitor="eval_loss")
        trainer = create_trainer(stopper, tmp_path, metric_for_best_model="rank", **EVERY_EPOCH)
        trainer.train()
        assert_reproduces_outcome(trainer.model.compute_valid_logits(), stopper)
        assert load_trainer_rank(trainer.state.best_model_checkpoint) == pytest.approx(trainer.state.best_metric)
        assert load_trainer_rank(tmp_path / directory / "checkpoint-32") < trainer.state.best_metric


def test_logged_loss_with_an_auxiliary_term_is_monitored_uncalibrated(tmp_path):
    stopper = stopwell.TrainerAutoStopping()
    trainer = create_trainer(stopper, tmp_path, AuxiliaryNet(), save_strategy="no")
    with record_end_events() as events:
        trainer.train()
    assert stopper.temperature == 1
    assert stopper.outcome.best_value == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-5)
    assert events[0].rows().logits == pytest.approx(trainer.model.compute_valid_logits(), abs=1e-4)


def fit_keras(stopper, *callbacks, optimizer=None, **options):
    """Return a fitted regressor and its history. Its metric `size` is lowest in the first epoch."""

    def compute_size(labels, outputs):
        return keras.ops.abs(outputs)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(
        optimizer or keras.optimizers.SGD(0.001), "mse", metrics=[keras.metrics.MeanMetricWrapper(compute_size, "size")]
    )
    options = options or {"validation_data": (X_VALID, Y_VALID)}
    return model, model.fit(X, Y, 64, 4, verbose=0, callbacks=[*callbacks, stopper], **options).history


def create_keras_checkpoint(directory, monitor="val_size"):
    path = directory / "best.weights.h5"
    return keras.callbacks.ModelCheckpoint(path, monitor, save_best_only=True, save_weights_only=True, mode="min")


def evaluate_keras(model, path=None):
    if path:
        model.load_weights(path)
    return model.evaluate(X_VALID, Y_VALID, verbose=0, return_dict=True)


@POLICIES
def test_keras_monitors_the_checkpoint_metric_and_preserves_a_better_file(is_auto, tmp_path):
    stopper = stopwell.KerasAutoStopping() if is_auto else stopwell.KerasStopping()
    model, history = fit_keras(stopper, create_keras_checkpoint(tmp_path))
    assert stopper.outcome.best_epoch == (2.5 if is_auto else 1)
    assert stopper.outcome.best_value == pytest.approx(evaluate_keras(model)["size"], rel=1e-5)
    assert evaluate_keras(model, tmp_path / "best.weights.h5")["size"] == pytest.approx(history["val_size"][0])
    assert history["loss"] == sorted(history["loss"], reverse=True)
    if is_auto:
        assert evaluate_keras(model, tmp_path / "kept-best.weights.h5")["size"] == pytest.approx(
            stopper.outcome.best_value
        )
    assert len(read_files(tmp_path)) == (2 if is_auto else 1)


def test_keras_preserves_a_file_selected_by_an_unmeasurable_metric(tmp_path, capsys):
    logger = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(val_epoch=epoch))
    stopper = stopwell.KerasAutoStopping()
    model, history = fit_keras(stopper, logger, create_keras_checkpoint(tmp_path, "val_epoch"))
    assert "cannot measure valid_epoch, so it monitors valid_loss" in capsys.readouterr().out
    assert evaluate_keras(model, tmp_path / "best.weights.h5")["loss"] == pytest.approx(history["val_loss"][0])


def test_keras_restores_the_validated_ema_and_backs_up_the_old_file(tmp_path):
    stopper = stopwell.KerasStopping()
    optimizer = keras.optimizers.SGD(0.001, use_ema=True, ema_momentum=0.9)
    callbacks = [keras.callbacks.SwapEMAWeights(), create_keras_checkpoint(tmp_path, "val_loss")]
    model, _ = fit_keras(stopper, *callbacks, optimizer=optimizer)
    for path in (None, tmp_path / "best.weights.h5"):
        assert evaluate_keras(model, path)["loss"] == pytest.approx(stopper.outcome.best_value, rel=1e-5)
    assert evaluate_keras(model, tmp_path / "replaced-best.weights.h5")["loss"] < 0.9 * stopper.outcome.best_value


def test_keras_give_back_supports_validation_split():
    stopper = stopwell.KerasAutoStopping(give_back=True)
    model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(X, Y, 32, 50, verbose=0, validation_split=0.2, callbacks=[stopper])
    assert stopper.outcome.cooldown.trained_on_valid
