"""Pretrained encoders, frozen and fine-tuned, on the smallest real ones."""

import base64
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from helpers import (
    IMAGE_ENCODER,
    TEXT_ENCODER,
    Project,
    arrays_equal,
    find_free_port,
    generate_params,
    make_text_rows,
    run_cli,
    run_experiment,
    run_stages,
)
from stopwell import Model, StopwellError
from stopwell.core.files import read_arrays, read_json
from stopwell.features.encoders.embeddings import Embeddings
from stopwell.features.encoders.settings import Encoder
from stopwell.scaffold.encoders import select_encoders
from stopwell.training.data import TrainingData
from stopwell.training.members import make_loop
from stopwell.training.settings import Experiment

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("encoders")]

WORDS_BY_TOPIC = {
    "food": ["bread", "soup", "cheese", "apple", "butter", "rice", "cake", "salad"],
    "sport": ["tennis", "soccer", "golf", "hockey", "rugby", "boxing", "chess", "skiing"],
}
DATASET_PARAMS = "datasets: {d: {train: raw/t.csv, target: topic, valid: 0.3}}"


def make_sentences(row_count=120):
    random = np.random.default_rng(0)
    topics = np.resize(list(WORDS_BY_TOPIC), row_count)
    texts = [f"we talked about the {' and '.join(random.choice(WORDS_BY_TOPIC[topic], 3))} today" for topic in topics]
    return pd.DataFrame({"text": texts, "topic": topics})


@pytest.fixture
def study(study_directory, encoders):
    Embeddings._shared.clear()
    make_sentences().to_csv("raw/t.csv", index=False)
    return study_directory


def embed_cells(encoders, name, cells, **settings):
    return Embeddings(Encoder(name=name, **settings), encoders[name])(cells)


def test_text_embedding_is_the_mean_state_regardless_of_batch(study, encoders):
    from transformers import AutoModel, AutoTokenizer

    texts = ["soup", "a much longer text about tennis and golf", "x " * 30, ""]
    model = AutoModel.from_pretrained(encoders[TEXT_ENCODER]).eval()
    tokenizer = AutoTokenizer.from_pretrained(encoders[TEXT_ENCODER])
    mean_states = torch.cat([model(**tokenizer(text, return_tensors="pt"))[0].mean(dim=1) for text in texts])
    expected = torch.nn.functional.normalize(mean_states).detach().numpy()
    assert embed_cells(encoders, TEXT_ENCODER, texts) == pytest.approx(expected, abs=1e-3)


LONG_TEXTS = ["the " * 300 + ending for ending in ("soup and bread", "golf and tennis")]


def test_windows_reach_the_end_of_a_long_text(study, encoders):
    assert np.array_equal(*embed_cells(encoders, TEXT_ENCODER, LONG_TEXTS, tokens=16, windows=1))
    assert not np.allclose(*embed_cells(encoders, TEXT_ENCODER, LONG_TEXTS, tokens=16), atol=1e-3)


def test_truncated_texts_are_reported(study, encoders, capsys):
    Embeddings(Encoder(name=TEXT_ENCODER, tokens=16), encoders[TEXT_ENCODER]).precompute([*LONG_TEXTS, "a", "b"])
    assert "50.0% of the texts have over 56 tokens" in capsys.readouterr().out


def test_image_gets_the_preprocessing_of_its_encoder(study, encoders):
    import timm

    pixels = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    image = Image.fromarray(pixels).resize((300, 200), Image.Resampling.BICUBIC)
    image.save("i.png")
    model = timm.create_model(f"local-dir:{encoders[IMAGE_ENCODER]}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(image)[None])[0].detach().numpy()

    cells = [Path("i.png").read_bytes()]
    (at_default_size,) = embed_cells(encoders, IMAGE_ENCODER, cells)
    (at_small_size,) = embed_cells(encoders, IMAGE_ENCODER, cells, size=48)
    assert at_default_size @ expected / np.linalg.norm(expected) > 0.998
    assert at_default_size @ at_small_size < 0.998


def test_encoder_is_shared_pinned_and_bundled_for_offline_use(study, tmp_path_factory):
    computed_keys = []
    compute_chunks = Embeddings._compute_chunks

    def record_keys(embeddings, cells):
        computed_keys.extend(cells)
        return compute_chunks(embeddings, cells)

    with (
        mock.patch.object(Embeddings, "_compute_chunks", record_keys),
        mock.patch("stopwell.reporting.explanations.build_importance_tables", return_value=([], [])),
    ):
        run_stages(f"""{DATASET_PARAMS}
experiments:
  e: {{dataset: d, model: pretrained, encoder: {TEXT_ENCODER}, folds: 3, text: {{weighting: none}}}}
  trees: {{dataset: d, model: boosting, encoder: {{name: {TEXT_ENCODER}, components: 4}}}}""")
    assert len(computed_keys) == make_sentences()["text"].nunique()
    assert len(list(Path("models/e").rglob("model.safetensors"))) == 1
    revision = read_json(Path("encoders.lock"))["revisions"][TEXT_ENCODER]
    assert Model("models/e").record.settings["encoder"][0]["revision"] == revision

    deployment = tmp_path_factory.mktemp("deployment")
    shutil.copytree("models/e", deployment / "e")
    code = "from stopwell import Model; print(*Model('e').predict(['pasta with onions', 'a baseball match']))"
    offline_variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(deployment / "none")}
    assert Project(deployment).run(sys.executable, "-c", code, **offline_variables) == "food sport\n"
    assert [path.name for path in deployment.iterdir()] == ["e"]


def write_striped_images(directory):
    """Write 40 images whose label is the direction of their stripes, which are lost at 64 pixels."""
    random = np.random.default_rng(0)
    for index in range(40):
        label = index % 2
        stripes = np.tile((np.arange(192) // 2 % 2 * 200)[:, None, None], (1, 192, 3)).swapaxes(0, label)
        pixels = (stripes + random.integers(50, size=stripes.shape)).astype(np.uint8)
        (directory / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{label}/{index}.png")


def test_images_reach_the_encoder_at_full_resolution(study):
    write_striped_images(Path("raw/i"))
    params = "datasets: {d: {train: raw/i, valid: 0.3, image_shape: [8, 8]}}"
    _, metrics = run_experiment(params, f"model: pretrained, encoder: {IMAGE_ENCODER}")
    assert metrics["test"]["accuracy"] == 1

    model = Model("models/e")
    files = [Path("raw/i/0/0.png"), Path("raw/i/1/1.png")]
    assert model.predict(files).tolist() == [0, 1]
    assert model.predict([base64.b64encode(file.read_bytes()).decode() for file in files]).tolist() == [0, 1]
    assert run_cli("predict", "e", files[1]).split()[1] == "1.png,1"
    assert "100.00%" in run_cli("score", "e", "raw/i")

    fine_tuning = f"model: pretrained, encoder: {{name: {IMAGE_ENCODER}, size: 96}}, network: {{tune: 2}}"
    _, metrics = run_experiment(params, fine_tuning + ", stopping: {max_steps: 2}")
    assert metrics["test"]["accuracy"] == 1


def test_fine_tuning_warm_starts_the_head_and_stores_only_trained_layers(study):
    settings = f"model: pretrained, encoder: {TEXT_ENCODER}, network: {{tune: 1}}, stopping: {{max_steps: 3}}"
    _, metrics = run_experiment(DATASET_PARAMS, settings)
    assert metrics["test"]["accuracy"] == 1
    weights, _ = read_arrays(Path("models/e/weights-0.safetensors"))
    parts = ("head", "layer.1.", "layer.0.", "embeddings")
    assert [part for part in parts if any(part in name for name in weights)] == ["head", "layer.1."]


def test_fine_tuning_resumes_exactly(study):
    splits = [
        make_text_rows(table["text"].tolist(), (table["topic"] == "food").to_numpy(np.int32))
        for table in (make_sentences(), make_sentences(30))
    ]
    settings = {"encoder": TEXT_ENCODER, "network": {"tune": 2}, "stopping": {"max_steps": 8, "check_every": 4}}
    experiment = Experiment(dataset="d", model="pretrained", **settings).resolve_defaults(splits[0])
    data = TrainingData(splits).prepare_subset(experiment.feature_config, "train")[0]
    uninterrupted = make_loop(experiment, data)
    initial_weights = uninterrupted.backend.export_weights()
    for _ in uninterrupted.run():
        if uninterrupted.stopper.step == 4:
            arrays, details = uninterrupted.create_checkpoint()
            checkpoint = {name: array.copy() for name, array in arrays.items()}, json.loads(json.dumps(details))
    resumed = make_loop(experiment, data)
    list(resumed.run(checkpoint))
    assert arrays_equal(resumed.backend.export_weights(), uninterrupted.backend.export_weights())
    assert not arrays_equal(initial_weights, uninterrupted.backend.export_weights())


def remove_safetensors(directory):
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")


def add_custom_code(directory):
    (directory / "custom.py").write_text("open('ran', 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (directory / "config.json").write_text(json.dumps(config))


def remove_vocabulary(directory):
    (directory / "vocab.txt").unlink()


def corrupt_weights(directory):
    (directory / "model.safetensors").write_text("cut")


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (remove_safetensors, "encoder: raw/local", "has no model.safetensors"),
        (add_custom_code, "encoder: raw/local", "custom code, which is never run"),
        (remove_vocabulary, "encoder: raw/local", "has no tokenizer"),
        (corrupt_weights, "encoder: raw/local", "cannot be loaded"),
        (None, "encoder: raw/other", "there is no directory"),
        (None, "encoder: not a name", "neither a directory nor a name"),
        (None, f"encoder: {IMAGE_ENCODER}", "reads images, and the dataset has none"),
        (None, "encoder: raw/local, network: {tune: some}", "a number of layers, or all"),
        (None, "seed: 1", "name its `encoder`"),
    ],
)
def test_invalid_encoder_is_refused_with_the_cause(study, encoders, change, settings, message):
    shutil.copytree(encoders[TEXT_ENCODER], "raw/local")
    if change:
        change(Path("raw/local"))
    with pytest.raises(StopwellError, match=message):
        run_experiment(DATASET_PARAMS, f"model: pretrained, {settings}")
    assert not Path("ran").exists()


def test_unreachable_hub_is_reported_by_init_and_by_training(study_directory, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{find_free_port()}")
    params = generate_params(study_directory, make_sentences(), "--target", "topic")
    assert "There is no pretrained experiment, since the hub cannot be reached" in params
    assert "encoder:" not in params
    with pytest.raises(StopwellError, match=r"experiments.e.encoder: the hub cannot be reached.*under raw/"):
        run_experiment(params, "model: pretrained, encoder: some/encoder")


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        ("how do I get a new card for the trip", "all-MiniLM"),
        ("ich habe die Karte nicht und das ist schlecht", "multilingual"),
        ("我的卡还没有收到", "multilingual"),
        ("A17-x9 B22-k4 0042 ZZ-9", None),
    ],
)
def test_init_chooses_an_encoder_for_the_language(text, expected_name):
    names = [candidate.settings["name"] for candidate in select_encoders(make_text_rows([text] * 50), 10**6)]
    if expected_name:
        assert expected_name in names[0]
    else:
        assert not names
