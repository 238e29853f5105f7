"""The contract of every adapter, in each framework and under each policy."""

import inspect
import os
import shutil
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import stopwell
from framework_runs import (
    FIT_FUNCTIONS,
    FROZEN_WEIGHT_COUNT,
    Y_VALID,
    FitConfig,
    X,
    create_loaders,
    fit_lightning,
    fit_torch,
)
from helpers import REPOSITORY, Project
from stopwell.metrics.classification import compute_log_losses

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
DEVICE = os.environ.get("TEST_DEVICE", "cpu")


@pytest.fixture(params=FIT_FUNCTIONS)
def framework(request):
    return request.param


@pytest.fixture(params=[True, False], ids=["auto", "classic"])
def is_auto(request):
    return request.param


@pytest.fixture
def fit(framework, is_auto):
    return partial(FIT_FUNCTIONS[framework], is_auto)


@pytest.fixture
def config(tmp_path):
    return FitConfig(tmp_path, device=DEVICE)


def compute_calibrated_loss(result):
    return compute_log_losses(result.logits / result.stopper.temperature, Y_VALID).mean()


@pytest.mark.parametrize(
    ("name", "positional_names", "extra_keywords"),
    [
        ("KerasAutoStopping", ["validation_data"], {"train_inputs": None, "give_back": False}),
        ("LightningAutoStopping", [], {"give_back": False}),
        ("TrainerAutoStopping", [], {"give_back": False}),
        ("TorchAutoStopping", ["model", "optimizer", "validate"], {"max_epochs": None}),
    ],
)
def test_signature_and_help_show_every_option(name, positional_names, extra_keywords):
    stopper_type = getattr(stopwell, name)
    parameters = inspect.signature(stopper_type).parameters.values()
    keywords = {
        parameter.name: parameter.default for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY
    }
    shared = {"effort": 1.0, "max_steps": None, "max_minutes": None, "monitor": None, "mode": None, "verbose": True}
    assert keywords == shared | extra_keywords
    assert [parameter.name for parameter in parameters if parameter.name not in keywords] == [
        *positional_names,
        "rules",
    ]
    for parameter in parameters:
        assert f"    {parameter.name}: " in stopper_type.__init__.__doc__


def test_best_weights_by_the_weighted_loss_are_restored_and_checkpointed(fit, framework, config):
    class_weights = [1.0] * 5 + [6.0] * 5
    config = replace(config, class_weights=class_weights, epochs=10, learning_rate=0.1)
    result = fit(replace(config, has_batch_norm=framework != "keras"))
    row_weights = np.array(class_weights)[Y_VALID]
    weighted_loss = (compute_log_losses(result.logits, Y_VALID) * row_weights).mean()
    if framework != "keras":  # Keras divides by the row count, and PyTorch by the sum of the weights
        weighted_loss /= row_weights.mean()
    assert result.stopper.outcome.best_value == pytest.approx(weighted_loss, 1e-3)
    assert getattr(result.stopper, "temperature", 1) == 1
    assert result.accuracy > 0.9
    if result.load_best_logits:
        assert result.load_best_logits() == pytest.approx(result.logits, abs=1e-4)


def test_give_back_trains_on_validation_rows_without_biasing_the_score(framework, config, repository):
    config = replace(config, epochs=300, batch_size=32, accumulation_steps=2, stopper_options={"effort": 0.1})
    with stopwell.track("net") as run:
        result = FIT_FUNCTIONS[framework](True, replace(config, give_back=True))
        run.score("valid", labels=Y_VALID, logits=result.logits)
    outcome = result.stopper.outcome
    metrics = repository.read_json("results/net/metrics.json")
    assert outcome.stop_reason == "plateau"
    assert result.stopper.curve[-1]["epoch"] == pytest.approx(outcome.stopped_epoch / 1.2, rel=0.01)
    assert compute_calibrated_loss(result) < 0.7 * outcome.best_value
    assert metrics["valid"]["loss"] == pytest.approx(outcome.best_value, rel=1e-3)
    assert metrics["valid_is_of"] == "the weights before the cooldown"


def test_give_back_rejects_a_weighted_sampler():
    train_loader, valid_loader = create_loaders()
    weighted_loader = DataLoader(train_loader.dataset, 8, sampler=WeightedRandomSampler([1] * len(X), len(X)))
    model = torch.nn.Linear(1, 1)
    stopper = stopwell.TorchAutoStopping(model, torch.optim.SGD(model.parameters()), float)
    with pytest.raises(stopwell.StopwellError, match="no custom sampler"):
        next(stopper.batches(weighted_loader, give_back=valid_loader))


def test_snapshots_omit_a_frozen_backbone_under_mixed_precision(fit, framework, config):
    precision = "float16" if framework == "keras" or DEVICE != "cpu" else "bfloat16"
    config = replace(config, has_frozen_backbone=True, precision=precision)
    result = fit(replace(config, learning_rate=0.002, epochs=3, warmup_steps=2))
    for snapshot in result.stopper.state_dict()["weights"].values():
        assert sum(np.prod(tensor.shape) for tensor in snapshot.values()) < FROZEN_WEIGHT_COUNT
    assert result.accuracy > 0.6


def test_training_does_not_stop_during_warmup(fit, config):
    # The learning rate is too low to gain anything, and rises for longer than either policy would wait.
    result = fit(replace(config, learning_rate=1e-12, warmup_steps=200, batch_size=16, epochs=14))
    assert 200 < len(result.learning_rates) < 14 * 32


def test_default_policy_cools_and_calibrates_under_gradient_accumulation(framework, config):
    result = FIT_FUNCTIONS[framework](True, replace(config, batch_size=16, accumulation_steps=4, warmup_steps=5))
    outcome = result.stopper.outcome
    assert (outcome.stopped_step, outcome.stopped_epoch, len(result.learning_rates)) == (48, 6, 48)
    cooldown_rates = [0.02 * remaining_steps / 8 for remaining_steps in range(8, 0, -1)]
    assert result.learning_rates[-9:] == pytest.approx([0.02, *cooldown_rates], 1e-4)
    assert abs(result.stopper.temperature - 1) > 0.02
    assert outcome.best_value == pytest.approx(compute_calibrated_loss(result), 1e-3)


@pytest.mark.parametrize(
    ("framework", "is_auto"),
    [("torch", True), ("lightning", True), ("lightning", False), ("trainer", True), ("trainer", False)],
)
def test_resume_is_exact_before_and_during_the_cooldown(fit, framework, config, tmp_path):
    config = replace(config, epochs=13, patience=20)
    expected = fit(config)
    cooldown_index = -2 if framework == "trainer" else -1
    for path in (expected.checkpoint_paths[1], expected.checkpoint_paths[cooldown_index]):
        directory = tmp_path / f"from {path.stem}"
        directory.mkdir()
        resumed = fit(replace(config, directory=directory, resume_path=path))
        assert resumed.stopper.outcome == expected.stopper.outcome
        assert np.array_equal(resumed.logits, expected.logits)


def test_lightning_min_epochs_is_respected_and_the_next_fit_starts_clean(is_auto, config):
    config = replace(config, learning_rate=1e-12, epochs=60, batch_size=32)
    first = fit_lightning(is_auto, config, min_epochs=15)
    assert first.stopper.outcome.stopped_step == len(first.learning_rates) >= 15 * 16
    first.load_best_logits()  # this loads the checkpoint's state into the stopper
    second = fit_lightning(is_auto, replace(config, learning_rate=0.02, epochs=2), first.stopper)
    assert len(second.learning_rates) == 32
    assert second.accuracy > 0.8


@pytest.mark.parametrize("framework", ["torch", "lightning", "trainer"])
def test_batch_norm_statistics_match_the_restored_weights(framework, config):
    result = FIT_FUNCTIONS[framework](True, replace(config, has_batch_norm=True, learning_rate=0.1, epochs=2))
    linear, batch_norm = result.model.cpu().head[:2]
    assert batch_norm.running_mean.numpy() == pytest.approx(linear(torch.tensor(X)).detach().mean(dim=0), abs=1e-3)


def wrap_with_accelerate(model, optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=DEVICE == "cpu").prepare(model, optimizer)


def wrap_with_compile(model, optimizer):
    return torch.compile(model, backend="aot_eager" if DEVICE == "cpu" else "inductor"), optimizer


@pytest.mark.parametrize("wrap", [wrap_with_accelerate, wrap_with_compile])
def test_wrapped_model_trains_like_the_unwrapped_one(is_auto, wrap, config):
    config = replace(config, has_batch_norm=True, learning_rate=0.005)
    expected = fit_torch(is_auto, config)
    wrapped = fit_torch(is_auto, config, wrap)
    assert wrapped.learning_rates == expected.learning_rates
    assert wrapped.stopper.outcome.best_value == pytest.approx(expected.stopper.outcome.best_value, rel=0.02)


@pytest.mark.extended
def test_distributed_processes_agree_on_the_weights_and_only_one_writes(tmp_path):
    shutil.copy(REPOSITORY / "tests/distributed_runs.py", tmp_path / "train.py")
    project = Project(tmp_path)
    project.run("git", "init", "-q")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    import_path = os.pathsep.join(str(REPOSITORY / name) for name in ("src", "tests"))
    output = project.run(*torchrun, "--nproc-per-node=2", "train.py", PYTHONPATH=import_path, STOPWELL_TRACKING="off")
    rank_0_paths = sorted(tmp_path.glob("*-0.npy"))
    assert output.count("Stopped at epoch") == len(rank_0_paths) == 6
    for path in rank_0_paths:
        assert np.array_equal(np.load(path), np.load(path.with_name(path.name.replace("-0.", "-1.")))), path
    assert len(list(tmp_path.glob(".stopwell/runs/*/*"))) == len(list(tmp_path.glob("results/*/metrics.json"))) == 6


def test_token_losses_give_one_pairing_row_per_sequence(repository):
    import transformers

    sequences = torch.arange(8) + torch.arange(60)[:, None] % 9
    rows = [{"input_ids": tokens, "labels": tokens.masked_fill(tokens > 12, -100)} for tokens in sequences]
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(
            transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=1)
        ),
        transformers.TrainingArguments("out", max_steps=4, save_strategy="no", use_cpu=DEVICE == "cpu"),
        train_dataset=rows,
        eval_dataset=rows[:40],
        callbacks=[stopwell.TrainerAutoStopping()],
    )
    with stopwell.track("lm", metric="perplexity"):
        trainer.train()
    assert repository.read_json("results/lm/pairing.json")["rows"] == 40
    perplexity = repository.read_json("results/lm/metrics.json")["valid"]["perplexity"]
    assert perplexity == pytest.approx(np.exp(trainer.evaluate()["eval_loss"]), rel=1e-3)
