"""Each table gets its own image files or an error, and `init` copies only the files that the dataset reads."""

from contextlib import chdir
from pathlib import Path, PurePosixPath

import pandas as pd
import pytest

from helpers import make_png, parse_dataset_settings, run_cli
from stopwell import StopwellError
from stopwell.data.inputs import NewFileExtractor
from stopwell.data.loader import load_dataset
from stopwell.data.readers.dispatch import RawDataset
from stopwell.data.readers.image_paths import ImagePathResolver
from stopwell.data.settings import Dataset
from stopwell.records.schema import Schema
from stopwell.scaffold.init import create_study

pytestmark = pytest.mark.slow

ROW_COUNT = 30


@pytest.fixture(autouse=True)
def without_dvc(study_directory, monkeypatch):
    monkeypatch.setattr("stopwell.scaffold.init._set_up_git_and_dvc", lambda *arguments: None)


def write_images(directory, shade, first_number=0):
    """Write numbered images whose contents differ from those of any other `shade`, and return the contents."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    contents = [make_png((shade, index, 0)) for index in range(ROW_COUNT)]
    for index, content in enumerate(contents, first_number):
        Path(directory, f"{index}.png").write_bytes(content)
    return contents


def write_table(path, pattern="{}.png", first_number=0):
    table = pd.DataFrame({"photo": map(pattern.format, range(first_number, first_number + ROW_COUNT))})
    table["size"] = [(index * 7 % 11) / 2 for index in range(ROW_COUNT)]
    if "train" in path:
        table["label"] = ["a", "b"] * (ROW_COUNT // 2)
    table.to_csv(path, index=False)
    return table


def read_study_photos(**settings):
    """Run `init`, and return the photos of each table as the pipeline then reads them from the study."""
    create_study(Path("study"), {"train": "train.csv"} | settings, "d", quick=True)
    with chdir("study"):
        parts = load_dataset(Dataset(**parse_dataset_settings(Path("params.yaml").read_text()))).parts
    return {name: rows.inputs["photo"].tolist() for name, rows in parts.items()}


def read_new_photos(path):
    """Write a table of new rows to `path`, and return their photos as `predict` reads them."""
    schema = Schema("classification", {"photo": "photo", "size": "number"})
    return NewFileExtractor(Path(path), schema).extract_inputs(RawDataset(write_table(path)))["photo"].tolist()


def list_copied_files():
    return {path.relative_to("study/raw/d").as_posix() for path in Path("study/raw/d").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("train_directory", "test_directory", "pattern", "settings"),
    [
        ("train_images", "test_images", "{}.png", {}),
        ("images/training", "images/testing", "{}.png", {}),
        ("images", "images/test", "{}.png", {}),
        (".", "test", "{}.png", {}),
        ("train", "test", "DIRECTORY/{}.png", {}),
        ("train_images", "test_images", "{}.png", {"images": "train_images"}),
        ("train", "test", "DIRECTORY/{}.png", {"images": "train"}),
        ("b", "a", "{}.png", {"images": "b", "test_images": "a"}),
    ],
)
def test_same_file_names_resolve_per_table(train_directory, test_directory, pattern, settings):
    expected = {"train": write_images(train_directory, 1), "test": write_images(test_directory, 2)}
    write_table("train.csv", pattern.replace("DIRECTORY", train_directory))
    write_table("test.csv", pattern.replace("DIRECTORY", test_directory))
    assert read_study_photos(test="test.csv", **settings) == expected


def test_cli_options_set_each_tables_directory():
    for role, directory in (("train", "b"), ("test", "a")):
        write_images(directory, len(role))
        write_table(f"{role}.csv")
    run_cli("init", "d", "--quick", "--train=train.csv", "--test=test.csv", "--images=b", "--test-images=a")
    settings = parse_dataset_settings(Path("d/params.yaml").read_text())
    assert (settings["images"], settings["test_images"]) == ("raw/d/b", "raw/d/a")


def test_shared_directory_outranks_thumbnails():
    expected = {"train": write_images("images", 1), "test": write_images("images", 2, first_number=ROW_COUNT)}
    write_images("a_thumbnails", 3)
    write_images("a_thumbnails", 4, first_number=ROW_COUNT)
    write_table("train.csv")
    write_table("test.csv", first_number=ROW_COUNT)
    assert read_study_photos(test="test.csv") == expected


def test_unlisted_training_files_are_not_used_as_test_files():
    write_images("train", 1)
    write_images("train", 3, first_number=ROW_COUNT)
    expected = write_images("test", 2, first_number=ROW_COUNT)
    write_table("train.csv")
    write_table("test.csv", first_number=ROW_COUNT)
    assert read_study_photos(test="test.csv")["test"] == expected


def test_tied_directories_must_hold_equal_files():
    expected = write_images("first", 1)
    write_images("second", 2)
    write_table("train.csv")
    with pytest.raises(StopwellError, match=r"could be '.*first' .* or '.*second' .*`--images`"):
        read_study_photos()
    write_images("second", 1)
    assert read_study_photos() == {"train": expected}


def test_missing_file_does_not_select_another_directory():
    write_images("train", 1)
    write_images("test", 2)
    Path("test/7.png").unlink()
    write_table("train.csv")
    write_table("test.csv")
    with pytest.raises(StopwellError, match=r"line 9: photo '7.png': there is no such file in .*test"):
        read_study_photos(test="test.csv")


def test_separate_test_directory_requires_test_images():
    write_images("train", 1)
    write_images("test", 2)
    write_table("train.csv")
    write_table("test.csv")
    with pytest.raises(StopwellError, match=r"appear to be in .*test") as caught:
        load_dataset(Dataset(train="train.csv", test="test.csv", images="train"))
    assert caught.value.path == ("test_images",)


def test_two_paths_never_share_one_file():
    write_images("train", 1)
    write_table("train.csv", "train/{}.png")
    write_table("test.csv", "test/{}.png")
    with pytest.raises(StopwellError, match=r"'test/0.png': this and 'train/0.png' are different paths"):
        read_study_photos(test="test.csv")


def test_new_rows_use_the_directory_named_like_their_table():
    write_images("images", 1)
    expected = write_images("new", 2)
    assert read_new_photos("new.csv") == expected
    with pytest.raises(StopwellError, match=r"could be '.*images' .* or '.*new' .*`--images`"):
        read_new_photos("march.csv")


@pytest.mark.parametrize(
    "pattern", ["img/{0}.png;img/{0}.png", "img/{0}.png img/1.png", "['img/{0}.png', 'img/1.png']"]
)
def test_several_images_in_a_cell_are_refused(pattern):
    write_images("img", 1)
    write_table("train.csv", pattern)
    with pytest.raises(StopwellError, match=r"line 2: .*lists several images"):
        read_study_photos()


def test_lookup_ignores_other_directories():
    resolver = ImagePathResolver(Path("images"), [PurePosixPath(f"item{index}/front.png") for index in range(50)])
    assert resolver._list_matches("", ("images", "item7", "front.png")) == [PurePosixPath("item7/front.png")]


def test_init_copies_only_referenced_images():
    write_images("home/shop/images", 1)
    expected = write_images("home/Downloads", 2)[0]
    Path("home/payroll.csv").write_text("secret")
    table = write_table("home/shop/train.csv", "images/{}.png")
    table.loc[0, "photo"] = "../Downloads/0.png"
    table.to_csv("home/shop/train.csv", index=False)
    assert read_study_photos(train="home/shop/train.csv")["train"][0] == expected
    referenced = {f"home/shop/images/{index}.png" for index in range(1, ROW_COUNT)}
    assert list_copied_files() == {"train.csv", "home/Downloads/0.png", *referenced}


def test_init_does_not_copy_skipped_files():
    write_images("pets/cat", 1)
    write_images("pets/dog", 2)
    Path("pets/cat/credentials.json").write_text("{}")
    create_study(Path("study"), {"train": "pets"}, "d", quick=True)
    assert list_copied_files() == {f"pets/{name}/{index}.png" for name in ("cat", "dog") for index in range(ROW_COUNT)}
