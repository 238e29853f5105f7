"""Locate the image files of a dataset's training and test tables, from the settings or by a search beside each."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import pandas as pd

from stopwell.core.candidates import AmbiguityError, Candidate
from stopwell.core.errors import SettingError, StopwellError, prefix_errors
from stopwell.data.readers.image_paths import ImagePathResolver, list_paths
from stopwell.data.readers.image_search import find_image_files
from stopwell.data.settings import Dataset


def _open_configured(path: str) -> Candidate[ImagePathResolver]:
    with prefix_errors(path):
        return Candidate(ImagePathResolver(Path(path)), "")


def _find_paths(resolver: ImagePathResolver, table: pd.DataFrame, missing: Collection[str]) -> set[Path]:
    """Return the real path of each file that `table` names, or no path if `resolver` lacks any."""
    with suppress(StopwellError):
        names = {
            name for _, column in table.items() for name in resolver.find_files(list_paths(column, missing)).values()
        }
        root = resolver.path.resolve()
        return {root / name for name in names}
    return set()


def _search_near_table(dataset: Dataset, role: str, table: pd.DataFrame) -> Candidate[ImagePathResolver] | None:
    return find_image_files(Path(dataset.files[role]), table, role)


def _find_test_images(
    dataset: Dataset, resolver: ImagePathResolver, train: pd.DataFrame, test: pd.DataFrame
) -> Candidate[ImagePathResolver] | None:
    """Return the files of `test` if they are not among `resolver`, where those of `train` are.

    Directories often number their files alike, so finding the training table's files there proves nothing.
    """
    resolver = resolver.copy()
    train_files = _find_paths(resolver, train, dataset.read.missing)
    test_files = _find_paths(resolver, test, dataset.test_read_options.missing)
    if not train_files:
        return None
    if test_files and train_files.isdisjoint(test_files):
        test_images = None
        with suppress(AmbiguityError):  # only a directory named like the test table outweighs this
            test_images = _search_near_table(dataset, "test", test)
        if not test_images or not test_images.rank[0]:
            return None
    else:
        test_images = _search_near_table(dataset, "test", test)
    if (
        test_images
        and test_files
        and _find_paths(test_images.value, test, dataset.test_read_options.missing) == test_files
    ):
        return None
    return test_images


def choose_image_directories(
    dataset: Dataset, train: pd.DataFrame, test: pd.DataFrame | None, inferring: bool
) -> dict[str, Candidate[ImagePathResolver]]:
    """Return the files for the settings `images` and `test_images`. The second is left out if it is the first.

    `train` and `test` hold the tables' columns of image paths. Only with `inferring` is a directory accepted that the
    settings do not name, since DVC would not watch it.
    """
    if dataset.images:
        train_images: Candidate[ImagePathResolver] | None = _open_configured(dataset.images)
    else:
        train_images = _search_near_table(dataset, "train", train) if inferring else None
    if train_images is None:
        return {}
    if test is None:
        return {"images": train_images}
    if dataset.test_images:
        return {"images": train_images, "test_images": _open_configured(dataset.test_images)}
    test_images = _find_test_images(dataset, train_images.value, train, test)
    if test_images is None:
        return {"images": train_images}
    if not inferring:
        raise SettingError(
            f"the test table's files appear to be in {test_images.value.path}, since {test_images.evidence}. "
            f"Name their directory here, even if it is {dataset.images}.",
            "test_images",
        )
    return {"images": train_images, "test_images": test_images}
