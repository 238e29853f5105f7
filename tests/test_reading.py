"""Every supported file format gives the rows of a clean CSV file, or an error that names the cause."""

import gzip
import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from helpers import make_passenger_table
from stopwell import StopwellError
from stopwell.data.columns import parse_column
from stopwell.data.columns.image import get_pixels
from stopwell.data.columns.number import parse_numbers
from stopwell.data.loader import load_dataset
from stopwell.data.parsing import ValueFormat
from stopwell.data.readers import containers, delimited, images
from stopwell.data.readers.tables import read_table
from stopwell.data.settings import Dataset, ReadOptions
from stopwell.tasks import class_names

TABLE = make_passenger_table(60).replace("stern", "arrière")
CSV = TABLE.to_csv(index=False)

pytestmark = pytest.mark.usefixtures("study_directory")


def load_rows(train, part="train", **settings):
    return load_dataset(Dataset(train=train, **settings)).parts[part]


def write_file(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def export_table(name, method, **options):
    getattr(TABLE, method)(name, index=False, **options)
    return name


WRITERS = {
    "tabs": lambda: export_table("t.tsv", "to_csv", sep="\t"),
    "german": lambda: export_table("t.csv", "to_csv", sep=";", decimal=",", date_format="%d.%m.%Y", encoding="cp1252"),
    "american dates": lambda: export_table("t.csv", "to_csv", date_format="%m/%d/%Y", na_rep="NA"),
    "month names": lambda: export_table("t.csv", "to_csv", date_format="%d %b %Y", quoting=1),
    "utf-16": lambda: export_table("t.txt", "to_csv", sep="\t", encoding="utf-16", lineterminator="\r\n"),
    "title": lambda: write_file("t.csv", "\ufeffPassengers of 2024\n\n" + CSV + ",,,,,,\n\n"),
    "spaces": lambda: write_file("t.csv", CSV.replace(",", " , ").replace("\n", "\r")),
    "joined files": lambda: write_file("t.csv", CSV.replace("\n000030", "\n" + CSV.partition("\n")[0] + "\n000030")),
    "gzip": lambda: write_file("t.CSV.gz", gzip.compress(CSV.encode())),
    "zip": lambda: export_table("t.csv.zip", "to_csv"),
    "parquet": lambda: export_table("t.parquet", "to_parquet"),
    "excel": lambda: export_table("t.xlsx", "to_excel", startrow=2),
    "json lines": lambda: export_table("t.jsonl", "to_json", orient="records", lines=True, date_format="iso"),
}


@pytest.mark.parametrize("file_format", WRITERS)
def test_each_format_gives_the_clean_rows(file_format):
    clean = load_rows(write_file("clean.csv", CSV), target="Kept")
    other = load_rows(WRITERS[file_format](), target="kept")
    type_names = {"Fare": "number", "Deck": "category", "Alone": "boolean", "Booked": "date", "Age": "number"}
    assert clean.schema.columns == other.schema.columns == type_names
    pd.testing.assert_frame_equal(other.inputs, clean.inputs)
    assert other.inputs["Fare"].tolist() == TABLE["Fare"].tolist()
    assert other.labels.tolist() == TABLE["Kept"].tolist()
    assert other.ids.tolist() == TABLE["Ticket"].tolist()


def test_utf_8_is_detected_despite_control_characters():
    table = read_table(Path(write_file("t.csv", "name,count\n\x1b[32mZoë\x1b[0m,1\nZoë,2\n")))
    assert table["name"].tolist() == ["\x1b[32mZoë\x1b[0m", "Zoë"]


def test_headerless_file_keeps_its_first_row():
    assert len(load_rows(write_file("t.csv", CSV.partition("\n")[2]), target=-1)) == len(TABLE)


CELLS = st.text(st.sampled_from('ab 1,;"\n|é'), max_size=8).map(lambda text: f"x{text}x")


@given(rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=30), separator=st.sampled_from(",;|"))
def test_quoted_cells_round_trip_across_blocks(tmp_path_factory, rows, separator):
    table = pd.DataFrame(rows, columns=["first", "second"])
    path = tmp_path_factory.getbasetemp() / "cells.csv"
    table.to_csv(path, sep=separator, index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "BLOCK_CHARACTERS", 40)
        patch.setattr(delimited, "HEAD_CHARACTERS", 120)
        assert read_table(path, ReadOptions(separator=separator), table).values.tolist() == table.values.tolist()


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "$2", "(3)", "−4", "50%"], [1234.5, 2, -3, -4, 0.5]),
        (["1.234,5", "0,25", "1 000"], [1234.5, 0.25, 1000]),
    ],
)
def test_formatted_numbers_are_parsed(cells, expected):
    assert parse_numbers(pd.Series(cells), ValueFormat()).tolist() == expected


def test_ambiguous_decimal_mark_requires_decimal():
    with pytest.raises(StopwellError, match="`decimal`"):
        parse_numbers(pd.Series(["1,234"]), ValueFormat())
    assert parse_numbers(pd.Series(["1,234"]), ValueFormat(decimal=","))[0] == 1.234


def test_ambiguous_date_order_requires_day_first():
    with pytest.raises(StopwellError, match="`day_first`"):
        parse_column(pd.Series(["01/02/2024"]), "date", ValueFormat())
    assert parse_column(pd.Series(["01/02/2024"]), "date", ValueFormat(day_first=True))[0].month == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV + "1,2\n", "line 62 has 2 cells where the table has 7"),
        (CSV.replace("\n000040", '\n"000040'), "opens a quote"),
        (CSV + "9,unknown,upper,True,2024-01-01,3,True\n", "line 62: Fare is 'unknown'.*`missing`"),
        (CSV.replace("Age", "Fare"), "two columns named Fare"),
        (CSV.replace("Kept", "Keep"), "Did you mean 'Keep'"),
        (CSV.partition("\n")[0], "no rows"),
        (bytes(range(256)) * 9, "not (a )?text"),
    ],
    ids=["short row", "open quote", "word among numbers", "duplicate column", "no target", "no rows", "binary"],
)
def test_malformed_table_error_names_the_cause(content, message):
    with pytest.raises(StopwellError, match=message):
        load_rows(write_file("t.csv", content), target="Kept")


def test_differently_spelled_test_labels_require_label_map():
    files = {
        "train": write_file("t.csv", CSV),
        "test": write_file("u.csv", CSV.replace("e\n", "e.\n").replace(",2024", ",2020")),
        "target": "Kept",
    }
    with pytest.raises(StopwellError, match="`label_map`"):
        load_rows(**files)
    mapped = load_rows(**files, part="test", label_map={"True.": True, "False.": False})
    assert mapped.labels.tolist() == TABLE["Kept"].tolist()


def write_images(directory, flat=False):
    for index in range(6):
        class_directory = "" if flat else ["dark", "light"][index % 2]
        suffix = ["png", "PNG", "bmp"][index % 3]
        path = Path(directory, class_directory, f"{index}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8 + index, 8), 200 * (index % 2)).save(path)
    return directory


def test_each_image_source_gives_the_same_rows():
    write_images("nested")
    for name in (".DS_Store", "README.txt", "dark/Thumbs.db", "dark/notes.txt"):
        write_file(f"nested/{name}", "not an image")
    with zipfile.ZipFile("all.zip", "w") as archive:
        for file in Path("nested").rglob("*"):
            archive.write(file)
    labels_path = write_file("l.csv", "id,label\n" + "".join(f"{n},{['dark', 'light'][n % 2]}\n" for n in range(6)))
    np.savez("both.npz", x=np.uint8([0, 200] * 3)[:, None, None].repeat(8, 1).repeat(8, 2), y=["dark", "light"] * 3)
    for rows in (
        load_rows("nested"),
        load_rows("all.zip"),
        load_rows(write_images("flat", flat=True), labels=labels_path),
        load_rows("both.npz"),
    ):
        assert (rows.schema.modality_name, rows.schema.classes, len(rows)) == ("image", ["dark", "light"], 6)
        assert get_pixels(rows.inputs["pixels"]).mean(axis=(1, 2, 3)).tolist() == (200 * rows.labels).tolist()


def test_text_files_are_decoded_individually():
    for name, encoding in (("a/1.txt", "utf-8"), ("a/2", "utf-16"), ("b/3.txt", "cp1252")):
        Path("texts", name).parent.mkdir(parents=True, exist_ok=True)
        write_file(f"texts/{name}", f"Le café {name}\r\n".encode(encoding))
    assert load_rows("texts").inputs["text"].tolist() == ["Le café a/1.txt", "Le café a/2", "Le café b/3.txt"]


def test_unreadable_image_error_names_the_file():
    write_file(f"{write_images('nested')}/dark/broken.png", "no image")
    with pytest.raises(StopwellError, match=r"dark/broken.png: this is not an image"):
        load_rows("nested")


def test_archive_is_never_extracted(study_directory):
    with tarfile.open("raw/t.tar", "w") as archive:
        member = tarfile.TarInfo("../escaped.csv")
        member.size = len(CSV.encode())
        archive.addfile(member, io.BytesIO(CSV.encode()))
    with pytest.raises(StopwellError, match="found no"):
        load_rows("raw/t.tar", target="Kept")
    assert not [*study_directory.rglob("escaped.csv"), *study_directory.parent.glob("escaped.csv")]


def test_pickled_array_is_refused():
    np.save("x.npy", np.array([{}, {}]))
    with pytest.raises(StopwellError, match="not an array of numbers"):
        load_rows("x.npy")


@pytest.mark.parametrize(
    ("module", "limit", "write_source"),
    [
        (images, "MAX_PIXELS", lambda: write_images("nested")),
        (containers, "MAX_MEMBERS", lambda: write_images("nested")),
        (containers, "MAX_UNCOMPRESSED_BYTES", WRITERS["zip"]),
        (class_names, "MAX_CLASSES", WRITERS["zip"]),
    ],
)
def test_oversized_input_error_states_the_limit(monkeypatch, module, limit, write_source):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(StopwellError, match="the limit is"):
        load_rows(write_source(), target="Deck")
