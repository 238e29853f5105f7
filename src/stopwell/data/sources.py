"""The datasets that Stopwell knows by name. Each loader returns `train` rows, and `test` rows if there are any."""

import gzip
import hashlib
import tarfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from stopwell.core.errors import StopwellError
from stopwell.data.columns.image import make_image_table
from stopwell.data.downloads import RemoteFile, fetch_file, find_local_copy, format_download_hint
from stopwell.data.readers.arrays import parse_idx
from stopwell.data.readers.containers import CORRUPTION_ERRORS
from stopwell.data.rows import Rows
from stopwell.data.settings import Dataset
from stopwell.records.schema import PIXELS, Schema

type RowsBySplit = dict[str, Rows]

DIGIT_CLASSES = [str(digit) for digit in range(10)]
FASHION_CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"]
FASHION_CLASSES += ["Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]

IDX_URLS = {
    "mnist": [
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
    ],
    "fashion-mnist": ["https://storage.googleapis.com/tensorflow/tf-keras-datasets/"],
}
# These are hashes of the decompressed files, because mirrors compress them differently.
IDX_SHA256 = {
    "mnist": {
        "train-images-idx3-ubyte.gz": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
        "train-labels-idx1-ubyte.gz": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
        "t10k-images-idx3-ubyte.gz": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
        "t10k-labels-idx1-ubyte.gz": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    },
    "fashion-mnist": {
        "train-images-idx3-ubyte.gz": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
        "train-labels-idx1-ubyte.gz": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
        "t10k-images-idx3-ubyte.gz": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
        "t10k-labels-idx1-ubyte.gz": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    },
}
NEWSGROUPS_SHA256 = "8f1b2514ca22a5ade8fbb9cfa5727df95fa587f4c87b786e15c759fa66d95610"
NEWSGROUPS_ARCHIVE = RemoteFile(
    "newsgroups",
    "20news-bydate.tar.gz",
    ["https://ndownloader.figshare.com/files/5975967"],
    lambda path: hashlib.sha256(path.read_bytes()).hexdigest() == NEWSGROUPS_SHA256,
)
NEWSGROUPS_POSTS = {"train": 11314, "test": 7532}
KAGGLE_DIGITS_URL = "https://www.kaggle.com/competitions/digit-recognizer/data"
KAGGLE_DIGITS_ROWS = {"train": 42_000, "test": 28_000}


def _make_image_rows(
    pixels: np.ndarray, labels: np.ndarray, classes: list[str], id_column: str, pixel_max: int = 255
) -> Rows:
    """Return rows of the greyscale images `pixels`. `labels` are indices into `classes`."""
    schema = Schema(
        "classification",
        {PIXELS: "image"},
        classes,
        id_column=id_column,
        image_shape=[*pixels.shape[1:], 1],
        pixel_max=pixel_max,
        label_type="whole" if all(map(str.isdigit, classes)) else "text",
    )
    return Rows(schema, make_image_table(pixels.astype(np.uint8, copy=False)[..., None]), labels.astype(np.int32))


def load_digits() -> RowsBySplit:
    from sklearn import datasets

    data = datasets.load_digits()
    return {"train": _make_image_rows(data.images, data.target, DIGIT_CLASSES, "ImageId", pixel_max=16)}


def load_iris() -> RowsBySplit:
    from sklearn import datasets

    data = datasets.load_iris()
    schema = Schema("classification", dict.fromkeys(data.feature_names, "number"), data.target_names.tolist())
    return {"train": Rows(schema, pd.DataFrame(data.data, columns=data.feature_names), data.target.astype(np.int32))}


def _read_verified_idx(path: Path, sha256: str) -> bytes | None:
    """Return the decompressed content of `path`, or None if it is damaged or does not have the hash `sha256`."""
    try:
        content = path.read_bytes() if path.name.endswith("ubyte") else gzip.decompress(path.read_bytes())
    except CORRUPTION_ERRORS:
        return None
    return content if hashlib.sha256(content).hexdigest() == sha256 else None


def _fetch_idx_array(source: str, name: str) -> np.ndarray:
    sha256 = IDX_SHA256[source][name]
    urls = [base_url + name for base_url in IDX_URLS[source]]
    path = fetch_file(RemoteFile(source, name, urls, lambda path: _read_verified_idx(path, sha256) is not None))
    content = _read_verified_idx(path, sha256)
    if content is None:
        raise StopwellError(f"{path} is damaged, or is not {source}'s file. Replace it with {urls[0]}")
    return parse_idx(content)


def _load_idx_source(source: str, classes: list[str], id_column: str) -> RowsBySplit:
    splits = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        pixels = _fetch_idx_array(source, f"{prefix}-images-idx3-ubyte.gz")
        labels = _fetch_idx_array(source, f"{prefix}-labels-idx1-ubyte.gz")
        splits[split] = _make_image_rows(pixels, labels, classes, id_column)
    return splits


def load_kaggle_digits() -> RowsBySplit:
    from stopwell.data.loader import load_user_files

    paths = {split: find_local_copy("digit-recognizer", f"{split}.csv") for split in KAGGLE_DIGITS_ROWS}
    for split, path in paths.items():
        if path is None:
            hint = format_download_hint("digit-recognizer", f"{split}.csv", KAGGLE_DIGITS_URL)
            raise StopwellError(f"Kaggle's {split}.csv needs a login, so Stopwell cannot download it.\n{hint}")
    dataset = Dataset(train=str(paths["train"]), test=str(paths["test"]), target="label", image_shape=[28, 28])
    splits = load_user_files(dataset).parts
    for split, expected_count in KAGGLE_DIGITS_ROWS.items():
        row_count = len(splits[split])
        if row_count != expected_count:
            raise StopwellError(f"{paths[split]}: expected Kaggle's {expected_count:,} rows, but found {row_count:,}.")
    schema = replace(splits["train"].schema, id_column="ImageId", target="Label")
    return {split: replace(rows, schema=schema) for split, rows in splits.items()}


def _read_posts(path: Path) -> dict[str, list[tuple[str, str, str]]]:
    """Return each split's posts in the archive at `path`, as (newsgroup, file name, text)."""
    posts: dict[str, list[tuple[str, str, str]]] = {split: [] for split in NEWSGROUPS_POSTS}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            split = name.parent.parent.name.removeprefix("20news-bydate-")
            if member.isfile() and split in posts and name.name.isdigit():
                file = archive.extractfile(member)
                assert file
                posts[split].append((name.parent.name, name.name, file.read().decode("latin-1")))
    return posts


def load_newsgroups() -> RowsBySplit:
    path = fetch_file(NEWSGROUPS_ARCHIVE)
    hint = f"Replace it with {NEWSGROUPS_ARCHIVE.urls[0]}"
    try:
        posts_by_split = _read_posts(path)
    except CORRUPTION_ERRORS:
        raise StopwellError(f"{path} is damaged. {hint}") from None
    # Repacked copies are common, so a local one is checked by its counts and not by its hash.
    counts = {split: len(posts) for split, posts in posts_by_split.items()}
    if counts != NEWSGROUPS_POSTS:
        raise StopwellError(f"{path} should hold {NEWSGROUPS_POSTS} posts, but holds {counts}. {hint}")
    schema = Schema("classification", {"text": "text"}, sorted({group for group, _, _ in posts_by_split["train"]}))
    splits = {}
    for split, posts in posts_by_split.items():
        groups, _, texts = zip(*sorted(posts), strict=True)
        labels = np.searchsorted(schema.classes, groups).astype(np.int32)
        splits[split] = Rows(schema, pd.DataFrame({"text": texts}), labels)
    return splits


SOURCES: dict[str, Callable[[], RowsBySplit]] = {
    "digits": load_digits,
    "iris": load_iris,
    "mnist": partial(_load_idx_source, "mnist", DIGIT_CLASSES, "ImageId"),
    "fashion-mnist": partial(_load_idx_source, "fashion-mnist", FASHION_CLASSES, "Id"),
    "kaggle-digits": load_kaggle_digits,
    "newsgroups": load_newsgroups,
}
