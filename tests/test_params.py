import re
from pathlib import Path

import pytest

from helpers import PATHS, REPOSITORY, load_splits
from stopwell import StopwellError
from stopwell.core.code_hash import import_object
from stopwell.data.settings import SOURCE_MODALITIES, Dataset, ReadOptions
from stopwell.data.sources import SOURCES
from stopwell.features.encoders.settings import Encoder
from stopwell.features.settings import TableSettings, TextSettings
from stopwell.models import FAMILIES
from stopwell.models.settings import Training
from stopwell.stopping.settings import Stopping
from stopwell.study.params import check_files, load_study
from stopwell.study.sweep import Range, Sweep
from stopwell.training.augmentation import Augment
from stopwell.training.settings import Blend, Experiment

BASE = """\
datasets:
  iris: {source: iris}
experiments:
  first:
    dataset: iris
    framework: torch
    model: mlp
"""


@pytest.fixture
def load_params(study_directory):
    Path("custom/mine.py").write_text(
        "class Good:\n    def __init__(self, size=1): self.size = size\n    def on_check(self, state): pass\n"
        "class Typo:\n    def on_epoch_ends(self, state): pass\n"
    )

    def load_text(text):
        PATHS.params_file.write_bytes(text.encode())
        study = load_study(PATHS.params_file)
        check_files(study, PATHS)
        return study

    return load_text


def test_minimal_experiment_uses_auto_policy(load_params):
    assert load_params(BASE).experiments["first"].stopping.policy == "auto"


def test_user_settings_override_tuned_defaults():
    def resolve_experiment(**settings):
        return Experiment(dataset="d", framework="torch", model="cnn", **settings).resolve_defaults(
            load_splits("digits")["train"]
        )

    assert (resolve_experiment().training.learning_rate, resolve_experiment().augment.rotate) == (0.005, 10)
    overridden = resolve_experiment(training={"optimizer": "sgd"}, augment={})
    assert (overridden.training.learning_rate, overridden.augment.rotate) == (0.005, 0)
    assert resolve_experiment(defaults="plain").training == Training()


def test_patience_selects_classic_stopping(load_params):
    stopping = load_params(BASE + "    stopping: {patience: 10}").experiments["first"].stopping
    assert (stopping.policy, stopping.max_epochs) == ("classic", 1000)


def test_bom_crlf_and_letter_case_are_normalized(load_params):
    handwritten = "\ufeff" + BASE.replace("torch", "Torch").replace("mlp", "MLP").replace("\n", "\r\n\r\n")
    assert load_params(handwritten + "    stopping:\r\n    training: {learning_rate: 3e-3}") == load_params(BASE)


def test_dumped_settings_round_trip(load_params):
    for extra in ("", "    stopping: {patience: 1}\n    callbacks: [{use: 'mine:Good', args: {size: 3}}, mine.Good]"):
        experiment = load_params(BASE + extra).experiments["first"]
        assert Experiment.model_validate(experiment.model_dump()) == experiment
    assert [callback.call().size for callback in experiment.callbacks] == [3, 1]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("stoping: {}", r"8: experiments.first.stoping: unknown key 'stoping'. Did you mean 'stopping'\? Choose from"),
        ("stopping:\n      patiance: 3", r"9: experiments.first.stopping.patiance: .*'patience'"),
        ("stopping: {patience: -1}", "patience: this must be greater than or equal to 0, not -1"),
        ("stopping: {patience: true}", "valid integer"),
        ("stopping: 10", "expected `key: value` lines"),
        ("stopping: {monitor: val_loss}", "Did you mean 'valid_loss'"),
        ("stopping: {mode: max}", "worst weights"),
        ("stopping: {min_delta: 0.1}", "only with patience"),
        ("stopping: {patience: 3, effort: 2}", "only with the auto policy"),
        ("stopping: {patience: 3, policy: auto}", "only with policy: classic"),
        ("stopping: {policy: classic}", "nothing is sure to stop"),
        ("stopping: {min_epochs: 9, max_epochs: 3}", "exceeds max_epochs"),
        ("stopping: {monitor: valid_accuracy, target: 98}", "between 0 and 1"),
        ("training: {optimizer: adm}", "Choose from: adamw, adam, muon, sgd"),
        ("training: {learning_rate: .nan}", "finite"),
        ("training: {momentum: 0.9}", "only with optimizer: sgd"),
        ("training: {schedule: cosine}", "cools the learning rate itself"),
        ("training: {schedule: cosine}\n    stopping: {patience: 3}", "needs its length"),
        ("network:\n      hidden:\n        - 8\n        - 0", r"11: experiments.first.network.hidden.1: "),
        ("network: {cell: gru}", "unknown key 'cell'"),
        ("augment: {rotate: 5}", "for images"),
        ("transformer: mine:Absent", "unknown name 'Absent'"),
        ("seeds: 0", "greater than or equal to 1"),
        ("callbacks: [absent:Thing]", "go in custom/"),
        ("callbacks: [mine:Goood]", "Did you mean 'Good'"),
        ("callbacks: [mine:Typo]", "Did you mean 'on_epoch_end'"),
        ("callbacks: [{use: 'mine:Good', args: {sise: 2}}]", "unexpected keyword argument 'sise'"),
    ],
)
def test_invalid_setting_error_gives_line_and_key(load_params, extra, message):
    with pytest.raises(StopwellError, match=message) as raised:
        load_params(f"{BASE}    {extra}\n")
    assert re.fullmatch(r"params.yaml:\d+: experiments.first[\w.]+: .+", str(raised.value))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch", "pytorch", r"6: .*Did you mean 'torch'\? Choose from: torch, tensorflow"),
        ("dataset: iris", "dataset: irs", "5: .*unknown dataset 'irs'"),
        ("dataset: iris", "datset: iris", "5: .*Did you mean 'dataset'"),
        ("    model: mlp\n", "", "4: experiments.first: the key 'model' is missing"),
        ("mlp", "boosting", "boosting runs on lightgbm"),
        ("source: iris", "train: train.csv", "put train.csv under raw/"),
        ("source: iris", "train: raw/absent.csv", "2: datasets.iris.train: there is no raw/absent.csv"),
        ("source: iris", "source: iris, metric: acuracy", "Did you mean 'accuracy'"),
        ("mlp", "cnn", "cnn reads images"),
        ("mlp", "cnnn\n    network: {stem: 3}", "^[^\n]*unknown model[^\n]*$"),
        ("first", "a.b", "4: .*a name starts with a letter"),
        ("first", "a;b", "a name starts with a letter"),
        ("experiments:", "  Iris: {source: iris}\nexperiments:", "letter case"),
        ("source: iris", "source: mnist, test: 0.1", "publisher's test split"),
        ("    model", "\tmodel", "not valid YAML"),
        ("model: mlp", "model: mlp\n    model: cnn", "duplicate key"),
        (BASE, "", "'datasets' is missing"),
    ],
)
def test_invalid_study_is_rejected(load_params, old, new, message):
    with pytest.raises(StopwellError, match=message):
        load_params(BASE.replace(old, new))


@pytest.mark.parametrize("params", [REPOSITORY / "params.yaml", *REPOSITORY.glob("studies/*/params.yaml")])
def test_repository_studies_are_valid(params):
    assert load_study(params).experiments


def test_every_source_has_a_modality():
    assert SOURCE_MODALITIES.keys() == SOURCES.keys()


def test_reference_documents_every_key():
    reference = (REPOSITORY / "docs/reference.md").read_text()
    sections = [
        Dataset,
        ReadOptions,
        Experiment,
        Blend,
        Sweep,
        Range,
        Training,
        Stopping,
        Augment,
        TextSettings,
        TableSettings,
        Encoder,
        *map(import_object, FAMILIES.values()),
    ]
    assert [key for section in sections for key in section.model_fields if f"`{key}`" not in reference] == []
