"""One small training run for each stopper, written against the public API alone.

generate.py calls these functions to save checkpoints, and tests/test_formats.py calls them to resume. Each takes
`load_from`, a checkpoint directory or None, and `save_to`, which maps batch indices to checkpoint directories.
Each returns the stopper and the restored model's logits on the first validation rows.
"""

import logging
import shutil
import tempfile
from dataclasses import asdict
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import stopwell

BATCH_SIZE = 8
STEPS_PER_EPOCH = 8
MAX_EPOCHS = 100
LEARNING_RATE = 0.3
LOGIT_ROW_COUNT = 4

# RandomState, whose stream NumPy keeps constant across releases.
_random = np.random.RandomState(0)
_inputs = _random.normal(size=(96, 4)).astype(np.float32)
_labels = (_inputs[:, 0] - _inputs[:, 1] + _random.normal(size=96) > 0).astype(np.int64)
TRAIN = (_inputs[:64], _labels[:64])
VALID = (_inputs[64:], _labels[64:])

VALID_LOSSES = [0.9, 0.7, 0.5, 0.52, 0.54, 0.56, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.2]
TRAIN_LOSSES = [0.9, 0.7, 0.5, 0.49, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3, 0.3]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 2))

    def forward(self, inputs, labels=None):
        logits = self.layers(inputs)
        return logits if labels is None else {"loss": cross_entropy(logits, labels), "logits": logits}

    def compute_logits(self):
        return self.eval()(torch.tensor(VALID[0][:LOGIT_ROW_COUNT])).tolist()

    def make_optimizer(self):
        return torch.optim.SGD(self.parameters(), LEARNING_RATE)


def make_loader(split):
    return DataLoader(TensorDataset(*map(torch.tensor, split)), BATCH_SIZE)


def save_torch_states(directory, *objects):
    if directory:
        torch.save([entry.state_dict() for entry in objects], directory / "checkpoint.pt")


def load_torch_states(directory, *objects):
    if directory:
        for entry, state in zip(objects, torch.load(directory / "checkpoint.pt", weights_only=True), strict=True):
            entry.load_state_dict(state)


def run_torch_rules(make_rules, load_from, save_to, warmup_epochs=1):
    """Apply the rules to a fixed curve. A step is an epoch, and the model's bias records the epoch."""
    model = nn.Linear(1, 1)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    optimizer = torch.optim.SGD(model.parameters())
    stopper = stopwell.TorchStopping(model, *make_rules(), verbose=False)
    load_torch_states(load_from, model, stopper)
    with stopper:
        for index in range(int(model.bias.item()), len(VALID_LOSSES)):
            save_torch_states(save_to.get(index), model, stopper)
            optimizer.param_groups[0]["lr"] = min(1, (index + 1) / warmup_epochs)
            optimizer.step()
            nn.init.constant_(model.bias, index + 1)
            if stopper.check(valid_loss=VALID_LOSSES[index], train_loss=TRAIN_LOSSES[index]):
                break
    return stopper, [model.bias.tolist()]


def run_torch_auto(load_from, save_to, give_back=False, batches_per_step=1, valid_repeats=1):
    model = Classifier()
    optimizer = model.make_optimizer()
    valid_inputs, valid_labels = (torch.tensor(array.repeat(valid_repeats, axis=0)) for array in VALID)
    stopper = stopwell.TorchAutoStopping(model, optimizer, lambda: (model(valid_inputs), valid_labels), verbose=False)
    load_torch_states(load_from, model, optimizer, stopper)
    valid_dataset = make_loader(VALID).dataset if give_back else None
    for index, (inputs, labels) in enumerate(stopper.batches(make_loader(TRAIN), give_back=valid_dataset)):
        save_torch_states(save_to.get(index), model, optimizer, stopper)
        cross_entropy(model(inputs), labels).backward()
        if (index + 1) % batches_per_step == 0:
            optimizer.step()
            optimizer.zero_grad()
    return stopper, model.compute_logits()


def run_keras(make_stopper, load_from, save_to):
    import keras

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(3, activation="tanh", name="hidden"), keras.layers.Dense(2, name="output")]
    model = keras.Sequential([keras.Input((4,)), *layers], name="classifier")
    model.compile(keras.optimizers.SGD(LEARNING_RATE), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
    variables = [*model.weights, *model.optimizer.variables]
    stopper = make_stopper()
    if load_from:
        for variable, array in zip(variables, np.load(load_from / "variables.npz").values(), strict=True):
            variable.assign(array)
        stopper.load(load_from / "stopper.safetensors")

    def save_checkpoint(epoch, logs):
        if directory := save_to.get(epoch * STEPS_PER_EPOCH):
            np.savez(directory / "variables.npz", *(variable.numpy() for variable in variables))
            stopper.save(directory / "stopper.safetensors")

    model.fit(
        *TRAIN,
        batch_size=BATCH_SIZE,
        epochs=MAX_EPOCHS,
        initial_epoch=int(model.optimizer.iterations) // STEPS_PER_EPOCH,
        validation_data=VALID if isinstance(stopper, stopwell.KerasStopping) else None,
        shuffle=False,
        callbacks=[stopper, keras.callbacks.LambdaCallback(on_epoch_begin=save_checkpoint)],
        verbose=0,
    )
    return stopper, np.asarray(model(VALID[0][:LOGIT_ROW_COUNT])).tolist()


def run_lightning(make_stopper, load_from, save_to):
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.classifier = Classifier()

        def training_step(self, batch):
            return self.classifier(*batch)["loss"]

        def validation_step(self, batch):
            self.log("val_loss", self.classifier(*batch)["loss"])

        def on_train_epoch_end(self):
            if directory := save_to.get(self.global_step):
                self.trainer.save_checkpoint(directory / "checkpoint.ckpt")

        def configure_optimizers(self):
            return self.classifier.make_optimizer()

    module = Module()
    stopper = make_stopper()
    trainer = lightning.Trainer(
        max_epochs=MAX_EPOCHS,
        callbacks=[stopper],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, make_loader(TRAIN), make_loader(VALID), ckpt_path=load_from and load_from / "checkpoint.ckpt")
    return stopper, module.classifier.compute_logits()


def run_trainer(make_stopper, load_from, save_to):
    import transformers

    class CheckpointCopier(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            control.should_save = state.global_step in save_to

        def on_save(self, args, state, control, **_):
            # The arguments hold absolute paths, and the model draws no random numbers.
            ignore = shutil.ignore_patterns("training_args.bin", "rng_state.pth")
            source = f"{args.output_dir}/checkpoint-{state.global_step}"
            shutil.copytree(source, save_to[state.global_step], ignore=ignore, dirs_exist_ok=True)

    model = Classifier()
    stopper = make_stopper()
    train, valid = ([{"inputs": row, "labels": label} for row, label in zip(*split)] for split in (TRAIN, VALID))
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = transformers.TrainingArguments(
            output_directory,
            num_train_epochs=MAX_EPOCHS,
            per_device_train_batch_size=BATCH_SIZE,
            per_device_eval_batch_size=len(valid),
            lr_scheduler_type="constant",
            use_cpu=True,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=train,
            eval_dataset=valid,
            callbacks=[stopper, CheckpointCopier()],
            optimizers=(model.make_optimizer(), None),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(load_from and str(load_from))
    return stopper, model.compute_logits()


RULE_RUNS = {
    "torch-patience": partial(
        run_torch_rules,
        lambda: [stopwell.Patience(4), stopwell.Target(0.1), stopwell.Divergence(5), stopwell.TimeLimit(60)],
    ),
    "torch-gl": partial(run_torch_rules, lambda: [stopwell.GL(15)]),
    "torch-pq": partial(run_torch_rules, lambda: [stopwell.PQ(0.1, strip=3)]),
    "torch-up": partial(run_torch_rules, lambda: [stopwell.UP(2, strip=2)]),
    "torch-warmup": partial(run_torch_rules, lambda: [stopwell.Patience(2)], warmup_epochs=8),
}
CLASSIC_RUNS = {
    "keras": partial(run_keras, lambda: stopwell.KerasStopping(stopwell.Patience(4))),
    "lightning": partial(run_lightning, lambda: stopwell.LightningStopping(stopwell.Patience(4))),
    "trainer": partial(run_trainer, lambda: stopwell.TrainerStopping(stopwell.Patience(4))),
}
AUTO_RUNS = {
    "torch-auto": run_torch_auto,
    "torch-give-back": partial(run_torch_auto, give_back=True),
    # With this many validation rows, the cost of a check sets the interval between checks.
    "torch-accumulation": partial(run_torch_auto, batches_per_step=2, valid_repeats=32),
    "keras-auto": partial(run_keras, lambda: stopwell.KerasAutoStopping(VALID)),
    "lightning-auto": partial(run_lightning, lambda: stopwell.LightningAutoStopping(give_back=True)),
    "trainer-auto": partial(run_trainer, lambda: stopwell.TrainerAutoStopping(give_back=True)),
}
RUNS = RULE_RUNS | CLASSIC_RUNS | AUTO_RUNS


def resume_run(directory):
    """Resume the checkpoint in `directory`, which is named RUN.PHASE, and return what the run ended with."""
    stopper, logits = RUNS[directory.stem](directory, {})
    result = {"outcome": asdict(stopper.outcome), "logits": logits}
    if directory.stem in AUTO_RUNS:
        result["temperature"] = stopper.temperature
        result["curve"] = [[point["epoch"], point["valid_loss"]] for point in stopper.curve]
    return result
