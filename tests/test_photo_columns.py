"""A table's column of image files."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import IMAGE_ENCODER, TEXT_ENCODER, make_png, run_cli, run_experiment
from stopwell import Model, StopwellError
from stopwell.data.loader import load_dataset
from stopwell.data.settings import Dataset

pytestmark = pytest.mark.xdist_group("encoders")


@pytest.fixture
def houses(study_directory):
    random = np.random.default_rng(0)
    shades = random.integers(256, size=90)
    area = random.normal(size=90).round(3)
    notes = random.choice(["sunny", "damp"], 90)
    Path("raw/photos").mkdir()
    for row, shade in enumerate(shades):
        Path(f"raw/photos/{row}.png").write_bytes(make_png((shade, 40, 255 - shade)))
    table = pd.DataFrame({"photo_id": [f"photos/{row}.png" for row in range(90)], "area": area})
    table["note"] = [f"a {word} house on lot {row}" for row, word in enumerate(notes)]
    table = table.assign(target=(shades / 75 + area + 2 * (notes == "sunny")).round(3))
    table.to_csv("raw/t.csv", index=False)
    return table


def load_photos(table):
    table.to_csv("raw/t.csv", index=False)
    return load_dataset(Dataset(train="raw/t.csv", images="raw/photos")).parts["train"].inputs["photo_id"].tolist()


@pytest.mark.slow
def test_photos_texts_and_numbers_feed_one_model(houses, encoders):
    params = "datasets: {d: {train: raw/t.csv, images: raw/photos, valid: 0.3}}"
    _, linear_metrics = run_experiment(params, "model: linear")
    experiment = f"model: pretrained, encoder: [{{name: {IMAGE_ENCODER}, size: 32}}, {TEXT_ENCODER}]"
    _, encoder_metrics = run_experiment(params, experiment)
    assert encoder_metrics["test"]["rmse"] < 0.8 * linear_metrics["test"]["rmse"]
    model = Model("models/e")
    printed = run_cli("predict", "e", "raw/t.csv").split()[1:]
    files = houses.assign(photo_id=[Path("raw", name) for name in houses["photo_id"]])
    assert model.predict(files) == pytest.approx([float(line.split(",")[1]) for line in printed], abs=0.02)
    served = files[:2].assign(photo_id=[base64.b64encode(files["photo_id"][0].read_bytes()).decode(), None])
    assert model.predict(served)[0] == pytest.approx(model.predict(files)[0], abs=0.02)
    with pytest.raises(StopwellError, match="must be base64"):
        model.predict(houses.assign(photo_id="raw/photos/1.png"))
    shutil.move("raw/photos", "moved")
    assert run_cli("predict", "e", "raw/t.csv", "--images", "moved").split()[1:] == printed
    assert "left out: 69.\n\nOn 21 rows" in run_cli("score", "e", "raw/t.csv", "--images", "moved")


@pytest.mark.slow
def test_init_finds_and_copies_the_image_directory(houses, monkeypatch):
    monkeypatch.setattr("stopwell.scaffold.init._set_up_git_and_dvc", lambda *arguments: None)
    for name, options in (("found", []), ("named", ["--images", "raw/photos"])):
        assert "Photographs: photo_id." in run_cli("init", name, "--train", "raw/t.csv", "--quick", *options)
        assert f"images: raw/{name}/photos" in Path(name, "params.yaml").read_text()
        assert len(list(Path(name, "raw", name, "photos").iterdir())) == 90


@pytest.mark.parametrize("spelling", ["photos\\{}.PNG", "{}.png", "C:/Users/me/photos/{}.png", " ./photos/{}.png"])
def test_path_spellings_resolve_to_the_same_files(houses, spelling):
    assert load_photos(houses.assign(photo_id=list(map(spelling.format, range(90))))) == load_photos(houses)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("photos/gone.png", "no such file"),
        ("../outside.png", "no such file"),
        ("bad.png", "not an image"),
        ("truncated.png", "damaged"),
    ],
)
def test_missing_or_unreadable_file_error_names_the_line(houses, cell, message):
    Path("raw/photos/bad.png").write_text("no picture")
    Path("raw/photos/truncated.png").write_bytes(make_png("red", (90, 90))[:-80])
    Path("raw/outside.png").write_bytes(make_png("red"))
    houses.loc[5, "photo_id"] = cell
    with pytest.raises(StopwellError, match=f"line 7: photo_id '{cell}': .*{message}"):
        load_photos(houses)
