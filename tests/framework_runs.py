"""One small fit on the digits for each adapter, written as a user would write it."""

import logging
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import stopwell
from stopwell.integrations.adapter import Adapter
from stopwell.stopping.listeners import LISTENERS

_DIGITS = load_digits()
_ORDER = np.random.default_rng(0).permutation(len(_DIGITS.target))
X = _DIGITS.data[_ORDER[:512]].astype(np.float32) / 16
Y = _DIGITS.target[_ORDER[:512]]
X_VALID = _DIGITS.data[_ORDER[-256:]].astype(np.float32) / 16
Y_VALID = _DIGITS.target[_ORDER[-256:]]
FROZEN_WEIGHT_COUNT = 64 * 4096
QUIET_LIGHTNING = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


@contextmanager
def record_end_events():
    """Listen as a tracked run does, and yield the list of each stopper's `TrainingEndEvent`."""
    events = []
    listener = SimpleNamespace(on_train_begin=lambda: None, on_check=lambda point: None, on_train_end=events.append)
    LISTENERS.append(listener)
    try:
        yield events
    finally:
        LISTENERS.pop()


@dataclass
class FitConfig:
    directory: Path | None = None
    epochs: int = 6
    batch_size: int = 64
    valid_batch_size: int = 256
    accumulation_steps: int = 1
    warmup_steps: int = 0
    learning_rate: float = 0.02
    class_weights: list[float] | None = None
    has_frozen_backbone: bool = False
    has_batch_norm: bool = False
    precision: str | None = None
    patience: int = 2
    resume_path: Path | None = None
    device: str = "cpu"
    give_back: bool = False
    stopper_options: dict = field(default_factory=dict)
    callbacks: list = field(default_factory=list)
    """The framework's callbacks that run after the stopper."""

    def get_warmup_factor(self, step):
        return min(1, (step + 1) / (self.warmup_steps + 1))

    def create_callback(self, stopper_type, is_auto):
        if is_auto:
            return stopper_type(give_back=self.give_back, **self.stopper_options)
        return stopper_type(stopwell.Patience(self.patience), **self.stopper_options)


@dataclass
class FitResult:
    stopper: Adapter
    model: object
    logits: np.ndarray
    """The validation logits of the model as the fit left it."""
    learning_rates: list[float]
    """What the framework showed at each optimizer step."""
    checkpoint_paths: list[Path] = field(default_factory=list)
    load_best_logits: Callable[[], np.ndarray] | None = None
    """Returns the validation logits of the checkpoint that the framework considers its best."""

    @property
    def accuracy(self):
        return np.mean(self.logits.argmax(axis=1) == Y_VALID)


class Net(nn.Module):
    def __init__(self, config=None):
        super().__init__()
        config = config or FitConfig()
        torch.manual_seed(0)
        self.backbone = nn.Linear(64, 4096).requires_grad_(False) if config.has_frozen_backbone else nn.Identity()
        self.head = nn.Sequential(nn.Linear(4096 if config.has_frozen_backbone else 64, 32))
        if config.has_batch_norm:
            self.head.append(nn.BatchNorm1d(32))
        self.head.extend([nn.ReLU(), nn.Linear(32, 10)])
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))  # averaging it would give NaN
        self.register_buffer("class_weights", config.class_weights and torch.tensor(config.class_weights))

    def forward(self, x, labels=None):
        logits = self.head(self.backbone(x)) + self.mask[0]
        return logits if labels is None else {"loss": self.compute_loss(logits, labels), "logits": logits}

    def compute_loss(self, logits, labels):
        return functional.cross_entropy(logits, labels, self.class_weights)

    def compute_valid_logits(self):
        return self.eval()(torch.tensor(X_VALID, device=self.mask.device)).detach().float().cpu().numpy()

    def create_optimizers(self, config):
        groups = [
            {"params": self.head[0].parameters()},
            {"params": self.head[1:].parameters(), "lr": config.learning_rate / 2},
        ]
        optimizer = torch.optim.Adam(groups, config.learning_rate)
        # A lambda, because the scheduler would save the attributes of any other callable in its state.
        return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: config.get_warmup_factor(step))


def create_loaders(config=None):
    config = config or FitConfig()
    train = TensorDataset(torch.tensor(X), torch.tensor(Y))
    valid = TensorDataset(torch.tensor(X_VALID), torch.tensor(Y_VALID))
    return DataLoader(train, config.batch_size), DataLoader(valid, config.valid_batch_size)


def create_trainer_datasets():
    return [[{"x": x, "labels": y} for x, y in loader.dataset] for loader in create_loaders()]


def load_trainer_checkpoint(directory, config=None):
    from safetensors.torch import load_file

    net = Net(config)
    net.load_state_dict(load_file(Path(directory, "model.safetensors")))
    return net


def fit_torch(is_auto, config, wrap=lambda model, optimizer: (model, optimizer)):
    net = Net(config).to(config.device)
    optimizer, scheduler = net.create_optimizers(config)
    model, optimizer = wrap(net, optimizer)
    train_loader, valid_loader = create_loaders(config)
    x_valid = torch.tensor(X_VALID, device=config.device)
    y_valid = torch.tensor(Y_VALID, device=config.device)
    if is_auto:
        stopper = stopwell.TorchAutoStopping(
            model, optimizer, lambda: (model(x_valid), y_valid), max_epochs=config.epochs, **config.stopper_options
        )
    else:
        stopper = stopwell.TorchStopping(model, stopwell.Patience(config.patience), **config.stopper_options)
    scaler = torch.amp.GradScaler(config.device, enabled=config.precision == "float16")
    components = (net, optimizer, scheduler, stopper)
    if config.resume_path:
        for component, state in zip(components, torch.load(config.resume_path), strict=True):
            component.load_state_dict(state)
    first_index = scheduler.last_epoch * config.accumulation_steps
    learning_rates = []
    checkpoint_paths = []

    def train_on_batch(index, x, y):
        if index and index % len(train_loader) == 0:
            checkpoint_paths.append(config.directory / f"{index}.pt")
            torch.save([component.state_dict() for component in components], checkpoint_paths[-1])
        dtype = getattr(torch, config.precision or "bfloat16")
        with torch.autocast(config.device, dtype, enabled=bool(config.precision)):
            loss = net.compute_loss(model(x.to(config.device)), y.to(config.device)) / config.accumulation_steps
        scaler.scale(loss).backward()
        if (index + 1) % config.accumulation_steps == 0:
            scaler.step(optimizer)
            scaler.update()
            learning_rates.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
            optimizer.zero_grad()

    if is_auto:
        batches = stopper.batches(train_loader, give_back=valid_loader if config.give_back else None)
        for index, batch in enumerate(batches, first_index):
            train_on_batch(index, *batch)
    else:
        with stopper:
            for epoch in range(first_index // len(train_loader), config.epochs):
                model.train()
                for index, batch in enumerate(train_loader, epoch * len(train_loader)):
                    train_on_batch(index, *batch)
                if stopper.check(valid_loss=net.compute_loss(model.eval()(x_valid), y_valid)):
                    break
    return FitResult(stopper, net, net.compute_valid_logits(), learning_rates, checkpoint_paths)


def fit_lightning(is_auto, config, stopper=None, package="lightning.pytorch", **trainer_options):
    lightning = import_module(package)
    logging.getLogger(package).setLevel(logging.ERROR)
    learning_rates = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(config)

        def training_step(self, batch):
            return self.net(*batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", self.net(*batch)["loss"])

        def on_before_optimizer_step(self, optimizer):
            learning_rates.append(optimizer.param_groups[0]["lr"])

        def configure_optimizers(self):
            optimizer, scheduler = self.net.create_optimizers(config)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    stopper_type = stopwell.LightningAutoStopping if is_auto else stopwell.LightningStopping
    stopper = stopper or config.create_callback(stopper_type, is_auto)
    checkpoints = [
        lightning.callbacks.ModelCheckpoint(config.directory / "last"),
        lightning.callbacks.ModelCheckpoint(config.directory, "{epoch:03}", save_top_k=-1, every_n_epochs=2),
    ]
    trainer = lightning.Trainer(
        max_epochs=config.epochs,
        callbacks=[stopper, *config.callbacks, *checkpoints],
        accumulate_grad_batches=config.accumulation_steps,
        precision={None: 32, "bfloat16": "bf16-mixed", "float16": "16-mixed"}[config.precision],
        accelerator=config.device,
        **(QUIET_LIGHTNING | {"devices": 1} | trainer_options),
    )
    module = Module()
    net = module.net
    train_loader, valid_loader = create_loaders(config)
    trainer.fit(module, train_loader, valid_loader, ckpt_path=config.resume_path)

    def load_best_logits():
        nn.init.zeros_(net.head[0].weight)
        trainer.validate(dataloaders=valid_loader, ckpt_path="best", verbose=False)
        return net.compute_valid_logits()

    checkpoint_paths = sorted(config.directory.glob("epoch*"))
    return FitResult(stopper, net, net.compute_valid_logits(), learning_rates, checkpoint_paths, load_best_logits)


def fit_trainer(is_auto, config):
    import transformers

    net = Net(config).to(config.device)
    stopper = config.create_callback(stopwell.TrainerAutoStopping if is_auto else stopwell.TrainerStopping, is_auto)
    arguments = transformers.TrainingArguments(
        config.directory,
        num_train_epochs=config.epochs,
        per_device_train_batch_size=config.batch_size,
        per_device_eval_batch_size=config.valid_batch_size,
        gradient_accumulation_steps=config.accumulation_steps,
        bf16=config.precision == "bfloat16",
        fp16=config.precision == "float16",
        use_cpu=config.device == "cpu",
        logging_steps=1,
        save_strategy="epoch",
        disable_tqdm=True,
        report_to=[],
    )
    train, valid = create_trainer_datasets()
    trainer = transformers.Trainer(
        net,
        arguments,
        train_dataset=train,
        eval_dataset=valid,
        callbacks=[stopper, *config.callbacks],
        optimizers=net.create_optimizers(config),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(config.resume_path and str(config.resume_path))

    def load_best_logits():
        return load_trainer_checkpoint(trainer.state.best_model_checkpoint, config).compute_valid_logits()

    learning_rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    checkpoint_paths = sorted(config.directory.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))
    return FitResult(stopper, net, net.compute_valid_logits(), learning_rates, checkpoint_paths, load_best_logits)


def build_keras_model(config):
    import keras

    class WarmupSchedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, batch_index):
            step = keras.ops.cast(batch_index // config.accumulation_steps, "float32")
            return config.learning_rate * keras.ops.minimum(1.0, (step + 1) / (config.warmup_steps + 1))

    keras.utils.set_random_seed(0)
    create_dense = partial(keras.layers.Dense, dtype=f"mixed_{config.precision}" if config.precision else None)
    model = keras.Sequential()
    if config.has_frozen_backbone:
        model.add(create_dense(4096, trainable=False))
    model.add(create_dense(32, activation="relu"))
    if config.has_batch_norm:
        model.add(keras.layers.BatchNormalization())
    model.add(keras.layers.Dense(10))
    optimizer = keras.optimizers.Adam(
        WarmupSchedule() if config.warmup_steps else config.learning_rate,
        gradient_accumulation_steps=config.accumulation_steps if config.accumulation_steps > 1 else None,
    )
    if config.precision == "float16":
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def fit_keras(is_auto, config):
    import keras

    model = build_keras_model(config)
    validation_data = (X_VALID, Y_VALID)
    if is_auto:
        stopper_type = partial(stopwell.KerasAutoStopping, validation_data, train_inputs=X)
    else:
        stopper_type = stopwell.KerasStopping
        if config.class_weights:  # Keras applies `class_weight` to training only
            validation_data += (np.array(config.class_weights)[Y_VALID],)
    stopper = config.create_callback(stopper_type, is_auto)
    learning_rates = []

    def record_learning_rate(batch_index, logs):
        if (batch_index + 1) % config.accumulation_steps == 0:
            learning_rates.append(float(model.optimizer.learning_rate))

    checkpoint = keras.callbacks.ModelCheckpoint(config.directory / "last.weights.h5", save_weights_only=True)
    recorder = keras.callbacks.LambdaCallback(on_train_batch_end=record_learning_rate)
    model.fit(
        X,
        Y,
        batch_size=config.batch_size,
        epochs=config.epochs,
        verbose=0,
        callbacks=[recorder, checkpoint, stopper, *config.callbacks],
        validation_data=None if is_auto else validation_data,
        class_weight=config.class_weights and dict(enumerate(config.class_weights)),
    )

    def load_best_logits():
        model.load_weights(checkpoint.filepath)
        return np.asarray(model(X_VALID))

    return FitResult(stopper, model, np.asarray(model(X_VALID)), learning_rates, load_best_logits=load_best_logits)


FIT_FUNCTIONS = {"torch": fit_torch, "lightning": fit_lightning, "trainer": fit_trainer, "keras": fit_keras}
