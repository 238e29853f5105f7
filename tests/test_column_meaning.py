"""Column types are inferred and parsed correctly, or an error names the line and the setting to use."""

import io
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from helpers import generate_params, make_passenger_table, make_text_rows, parse_dataset_settings, run_experiment
from stopwell import Model, StopwellError
from stopwell.data.columns import COLUMN_TYPES, infer_column_type, parse_column
from stopwell.data.columns.base import SAMPLE_ROWS, SLICE_ROWS, ColumnSample
from stopwell.data.columns.image import get_pixels
from stopwell.data.loader import load_dataset
from stopwell.data.parsing import ValueFormat
from stopwell.data.settings import Dataset
from stopwell.features.encodings import encode_categories, fit_categories
from stopwell.features.factory import fit_features
from stopwell.features.settings import FeatureConfig

pytestmark = pytest.mark.usefixtures("study_directory")

MLP = "framework: torch, model: mlp"
INDICES = np.arange(200)
SHUFFLED_INDICES = np.random.default_rng(0).permutation(200)


def infer_and_parse(cells, name="x", **options):
    """Return the inferred type name and the parsed values of `cells`, which start at line 2 of a file."""
    column = pd.Series(cells, pd.RangeIndex(2, len(cells) + 2), "str", name)
    value_format = ValueFormat(**options).infer_from(column.to_frame())
    type_name = infer_column_type(column, value_format).value
    return type_name, parse_column(column, type_name, value_format)


def parse_cells(cells, **options):
    return infer_and_parse(cells, **options)[1]


def load_table(table, **settings):
    table.to_csv("t.csv", index=False)
    return load_dataset(Dataset(train="t.csv", target="Kept", **settings))


def load_schema(table, **settings):
    return load_table(table, **settings).parts["train"].schema


@pytest.mark.parametrize(
    ("name", "values", "type_name"),
    [
        ("amount_paid", SHUFFLED_INDICES * 37, "number"),
        ("VALID", SHUFFLED_INDICES * 3, "number"),
        ("amount", ["007", *(SHUFFLED_INDICES[1:] * 37 + 11)], "number"),
        ("year", INDICES + 1800, "number"),
        ("dose", INDICES + 1, "number"),
        ("weight", [f"{value / 4} kg" for value in SHUFFLED_INDICES], "number"),
        ("clock", [f"{row // 60:02}:{row % 60:02}:07" for row in SHUFFLED_INDICES], "time"),
        ("mail", [f"n{row}@{'ab'[row % 2]}host.example" for row in INDICES], "text"),
        ("postcode", [f"0{1000 + row % 20}" for row in INDICES], "category"),
        ("shop_id", INDICES % 7, "number"),
        ("customer_id", SHUFFLED_INDICES * 37, None),
        ("customerid", INDICES + 500, None),
        ("Row No.", INDICES + 1, None),
        ("hash", [f"{row * 2654435761:x}" for row in INDICES + 9], None),
    ],
)
def test_only_evident_ids_are_dropped(name, values, type_name):
    dataset = load_table(make_passenger_table(200).assign(**{name: values}))
    assert dataset.parts["train"].schema.columns.get(name) == type_name
    assert (name in dataset.dropped_columns) == (type_name is None)


@pytest.mark.slow
def test_init_writes_dropped_columns_with_reasons(study_directory):
    table = make_passenger_table(99).assign(Ship="Ark", guest_id=INDICES[:99] * 7)
    params = generate_params(study_directory, table, "--target", "Kept", "--ignore", "Age")
    assert parse_dataset_settings(params)["ignore"] == ["Age", "Ship", "guest_id"]
    assert "- Ship  # it has one value throughout" in params
    assert "id: Ticket  # no value of it recurs" in params


def test_types_keeps_a_column_that_looks_like_an_id():
    table = make_passenger_table(99).assign(guest_id=INDICES[:99] * 7)
    assert load_schema(table, types={"guest_id": "category"}).columns["guest_id"] == "category"


@pytest.mark.parametrize(
    ("values", "expected_count"),
    [
        (["AA", "Aa", "aa"], 3),
        (["AaBb", "AABB", "aabb", "Aabb"], 4),
        (["A/A", "A/a", "a/a"], 3),
        (["mW", "MW", "mPa", "MPa"], 4),
        (["a", "A", "b"], 3),
        (["007", "07", "x"], 3),
        (["male", "Male", "MALE", "female"], 2),
        (["yes", "YES", "no", "No", "maybe"], 3),
        (["iPhone", "IPHONE", "iphone", "other"], 2),
        (["caf\u00e9", "cafe\u0301", "New  York", "new\u00a0york"], 2),
    ],
)
def test_only_equivalent_spellings_are_merged(values, expected_count):
    column = pd.Series(values * 2)
    codes = encode_categories(column, fit_categories(column, 99))
    assert (len(set(codes)), codes.min()) == (expected_count, 0)
    table = make_passenger_table(120).assign(Kept=np.resize(values, 120))
    assert len(load_schema(table).classes) == expected_count


@pytest.mark.parametrize("values", [["T", "t"], ["N", "T"], ["F", "N", "T"]])
def test_unpaired_letters_are_not_booleans(values):
    table = make_passenger_table(120).assign(x=np.resize(values, 120))
    assert load_schema(table).columns["x"] == "category"


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("x", ["0001-01-01", "1500-06-07", "9999-12-31"], ["0001-01-01", "1500-06-07", "9999-12-31"]),
        ("x", ["31/12/9999", "01/02/0001"], ["9999-12-31", "0001-02-01"]),
        ("x", ["14/07/62", "03/02/85", "01/01/01"], ["1962-07-14", "1985-02-03", "2001-01-01"]),
        ("x", ["14-Jul-48", "3 Feb 75"], ["1948-07-14", "1975-02-03"]),
        ("x", ["1/13/24 9:30", "2/1/19 0:00"], ["2024-01-13T09:30", "2019-02-01"]),
        (
            "x",
            ["2024-01", "Feb 2024", "2024年3月5日", "Mon, 1 Apr 2024"],
            ["2024-01", "2024-02", "2024-03-05", "2024-04"],
        ),
        ("x", [*["2024-03-04"] * 9, "2024"], [*["2024-03-04"] * 9, "2024"]),
        ("OrderDate", ["45304", "45305.5"], ["2024-01-13", "2024-01-14T12"]),
        ("date", ["20240113", "19991231"], ["2024-01-13", "1999-12-31"]),
        ("timestamp", ["1700000000", "1700000000500"], ["2023-11-14T22:13:20", "2023-11-14T22:13:20.5"]),
    ],
)
def test_dates_are_inferred_and_parsed(name, cells, expected):
    type_name, values = infer_and_parse(cells, name)
    assert type_name == "date"
    assert np.array_equal(values.to_numpy(), np.array(expected, "datetime64[us]"))


@pytest.mark.parametrize("name", ["candidate", "sales_to_date", "income"])
def test_serial_dates_require_a_date_name(name):
    assert infer_and_parse(["45304", "45305"], name)[0] == "number"


def test_ambiguous_century_requires_first_year():
    with pytest.raises(StopwellError, match=r"line 3: x '14/07/62'.*`first_year`"):
        parse_cells(["13/07/20", "14/07/62"])
    assert parse_cells(["13/07/20", "14/07/62"], first_year=1910).dt.year.tolist() == [1920, 1962]


def test_new_rows_use_the_century_of_the_training_rows():
    birth_dates = [f"14/07/{year % 100:02}" for year in range(1930, 2010)]
    value_format = ValueFormat(**load_schema(make_passenger_table(80).assign(Born=birth_dates)).notation)
    assert parse_column(pd.Series(["14/07/31"], name="Born"), "date", value_format).dt.year[0] == 1931


def test_times_of_day_are_parsed():
    type_name, values = infer_and_parse(["03:07:14", "12:05 AM", "1:30 pm", "0:00:01.5", "14h30"])
    assert type_name == "time"
    assert values.dt.total_seconds().tolist() == [11234, 300, 48600, 1.5, 52200]


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("app_version", ["5.3.12", "5.4.10", "6.1.11"], "category"),
        ("version", ["3.9", "3.10", "3.11"], "category"),
        ("price", ["3.9", "3.10", "3.11"], "number"),
        ("version_date", ["5.3.12", "5.4.12", "6.1.12"], "date"),
        ("version", ["05.03.12", "05.04.12"], "date"),
        ("x", ["5.3.12", "25.4.12"], "date"),
        ("x", ["1.1.12", "1.4.12", "1.7.12"], "date"),
        ("x", ["2006-07", "2007-08", "2011-12"], "category"),
        ("x", [f"{year}-{(year + 1) % 100:02}" for year in range(2000, 2013)], "category"),
        ("x", ["2006-07", "2006-08"], "date"),
        ("half_time_score", ["17:21", "12:15"], "category"),
        ("x", [f"{home}:{away}" for home in range(18, 30) for away in range(21, 33)], "category"),
        ("start_time", ["17:21", "12:16"], "time"),
        ("x", ["17:21", "12:05"], "time"),
        ("x", ["17:30", "12:15"], "time"),
        ("x", ["17:21", "12:47"], "time"),
        ("x", ["13 January 2024", "14 March 2023"], "date"),
    ],
)
def test_strongest_evidence_decides_the_type_in_any_order(monkeypatch, name, cells, expected):
    assert infer_and_parse(cells, name)[0] == expected
    monkeypatch.setattr("stopwell.data.columns.COLUMN_TYPES", dict(reversed(COLUMN_TYPES.items())))
    assert infer_and_parse(cells, name)[0] == expected


@pytest.mark.parametrize(("cells", "rival"), [(["5.3.12", "6.1.11"], "date"), (["17:21", "21:18"], "time")])
def test_tied_types_are_refused_until_one_is_stated(cells, rival):
    table = make_passenger_table(200).assign(x=cells * 100)
    with pytest.raises(StopwellError, match=rf"type of x could be '{rival}' \(.*\) or 'category' \(.*`types`"):
        load_table(table)
    for type_name in (rival, "category"):
        assert load_table(table, types={"x": type_name}).parts["train"].schema.columns["x"] == type_name


@pytest.mark.parametrize("unit", ["K", " kg"])
def test_number_without_the_unit_on_another_scale_is_refused(unit):
    cells = [f"{value / 10}{unit}" for value in range(11, 40)]
    assert parse_cells([*cells, "0"]).iloc[-1] == 0
    with pytest.raises(StopwellError, match=r"line 31: x '950' lacks the"):
        parse_cells([*cells, "950"])


def test_ambiguous_duration_is_refused():
    with pytest.raises(StopwellError, match=r"line 2.*hours or minutes"):
        parse_cells(["59:10", "1:02:03"])


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["3.650 €", "950 €", "12.001 €"], [3650, 950, 12001]),
        (["7.925", "263", "0.5"], [7.925, 263, 0.5]),
        (["7.925", "1.200"], [7.925, 1.2]),
        (["R$ 12", "₹ 7", "CHF 3"], [12, 7, 3]),
    ],
)
def test_decimal_mark_is_inferred_from_the_cells(cells, expected):
    assert parse_cells(cells).tolist() == expected


def test_ambiguous_dot_requires_decimal():
    for cells, options in ((["1.659 €", "1.701 €"], {}), (["3.658", "4.104"], {"semicolons": True})):
        with pytest.raises(StopwellError, match=r"line 2: the dot.*`decimal`"):
            parse_cells(cells, **options)
    assert parse_cells(["3.658 €"], decimal=",").tolist() == [3658]


@pytest.mark.slow
def test_big_integers_stay_distinct():
    codes = pd.array([2**60 + 1, 2**60 + 2, None] * 40, "Int64")
    pd.DataFrame({"x": codes, "z": SHUFFLED_INDICES[:120], "y": list("aba") * 40}).to_parquet("raw/t.parquet")
    experiment = "model: boosting, stopping: {max_steps: 300}"
    assert run_experiment("datasets: {d: {train: raw/t.parquet, target: y}}", experiment)[1]["test"]["accuracy"] == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("रोटी और दाल", {"रोटी", "और", "दाल"}),
        ("வணக்கம் كِتَاب", {"வணக்கம்", "كِتَاب"}),
        ("我爱北京tower", {"北京", "爱", "tower"}),
        ("ฉันกินข้าว", {"กิน", "ข้าว"}),
        ("Cafe\u0301 \uff21\uff22 👍", {"caf\u00e9", "ab", "👍"}),
    ],
)
def test_every_script_is_tokenized(text, words):
    assert words <= set(fit_features(make_text_rows([text]), FeatureConfig())[0].preprocessor.vocabularies[0].terms)


def make_png_chunk(tag, content):
    return struct.pack(">I", len(content)) + tag + content + struct.pack(">I", zlib.crc32(tag + content))


def make_16_bit_colour_png(values):
    """Return `values` in each of three channels. Pillow cannot write such a file."""
    scanlines = b"".join(b"\0" + line.repeat(3).astype(">u2").tobytes() for line in values)
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(scanlines), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_png_chunk(tag, content) for tag, content in chunks.items())


def write_scans(values, suffix):
    """Write the four images `values` in two classes, and return the source and its second image as a model's input."""
    if suffix == "npy":
        np.savez("scans.npz", x=values, y=list("abab"))
        return "scans.npz", values[1:2]
    for index, image in enumerate(values):
        path = Path("scans", "aabb"[index], f"{index}.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if "colour" in suffix:
            path.write_bytes(make_16_bit_colour_png(image))
        else:
            Image.fromarray(image).save(path)
    return "scans", [Path(f"scans/a/1.{suffix}")]


@pytest.mark.parametrize(
    ("dtype", "low", "high", "suffix"),
    [
        ("uint16", 0, 4095, "png"),
        ("uint16", 0, 4095, "colour.png"),
        ("int32", 0, 2e9, "tif"),
        ("int32", -1000, 3000, "tif"),
        ("float32", 0, 1, "tif"),
        ("float32", -1e-6, 1e-6, "tif"),
        ("float32", 0, 1, "npy"),
        ("int16", -1000, 3000, "npy"),
    ],
)
def test_high_bit_depth_images_keep_their_brightness(dtype, low, high, suffix):
    brightness = np.array([np.linspace(0, peak, 64).reshape(8, 8) for peak in (1, 0.5, 1, 0.5)])
    source, second_image = write_scans((low + brightness * (high - low)).astype(dtype), suffix)
    rows = load_dataset(Dataset(train=source)).parts["train"]
    pixels = get_pixels(rows.inputs["pixels"])
    assert pixels[..., 0] == pytest.approx(255 * brightness, abs=1.5)
    features = fit_features(rows, FeatureConfig())[0]
    assert np.array_equal(features.transform(second_image), pixels[1:2])


@given(centre=st.sampled_from([0, 1.7e12, -3e9]), power=st.integers(-200, 200), trees=st.booleans())
def test_scaling_preserves_order_at_any_offset_and_magnitude(centre, power, trees):
    rows = make_text_rows([""] * 200)
    rows.schema.columns["text"] = "number"
    rows.inputs["text"] = (centre + INDICES) * 10.0**power
    features, inputs = fit_features(rows, FeatureConfig(for_trees=trees))
    assert (np.diff(features.get_batch(inputs, slice(None))[:, 0]) > 1e-30).all()


def make_linear_table(row_count, seed):
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 3)), columns=["a", "b", "noise"])
    return table.assign(y=50 + 8 * table["a"] + 4 * table["b"] + table.pop("noise"))


@pytest.mark.slow
@pytest.mark.parametrize("row", [3, 5, 7])
def test_network_is_robust_to_outlier_features(study_directory, row):
    train = make_linear_table(300, 0)
    train.loc[row : row + 1, "a"] = 1e12, -9999
    params = generate_params(study_directory, train, "--target", "y", test=make_linear_table(100, 1))
    _, metrics = run_experiment(params, MLP)
    assert metrics["test"]["rmse"] < 1.5
    assert Model("models/e").predict([[-1e12, 0], [0, 1e300]]) == pytest.approx(50, abs=50)


@pytest.mark.slow
@pytest.mark.parametrize("outlier", [1e12, -9999])
def test_outlier_label_requires_missing_or_label_map(study_directory, outlier):
    train = make_linear_table(300, 0)
    train.loc[3, "y"] = outlier
    with pytest.raises(SystemExit, match="line 5: y is"):
        generate_params(study_directory, train, "--target", "y")
    for options in (["--missing", f"{outlier:.1f}"], ["--label-map", f"{outlier:.1f}", f"{outlier:.1f}"]):
        params = generate_params(study_directory, train, "--target", "y", *options)
        assert parse_dataset_settings(params)["task"] == "regression"


@pytest.mark.parametrize("seed", range(9))
def test_long_tailed_labels_are_accepted(seed):
    table = make_passenger_table(300).assign(Kept=np.random.default_rng(seed).pareto(0.9, 300))
    assert load_schema(table).task == "regression"


def test_unsupported_zip_method_is_named():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("t.csv", "a,b\n1,2\n")
        archive.filelist[0].compress_type = 9
    Path("t.zip").write_bytes(content.getvalue())
    with pytest.raises(StopwellError, match="deflate64"):
        load_dataset(Dataset(train="t.zip"))


def test_max_categories_keeps_the_most_frequent():
    rows = load_table(make_passenger_table(99)).parts["train"]
    features = fit_features(rows, FeatureConfig(table={"max_categories": 1}))[0]
    assert features.preprocessor.categories == {"Deck": [rows.inputs["Deck"].mode()[0]]}


def test_label_with_trailing_period_requires_label_map():
    table = make_passenger_table(99).assign(Kept=["stay.", *["stay", "leave"] * 49])
    with pytest.raises(StopwellError, match=r"line 2: Kept 'stay\.'.*`label_map`"):
        load_table(table)
    assert load_schema(table, label_map={"stay.": "stay"}).classes == ["leave", "stay"]


@pytest.mark.parametrize("dtype", ["str", "object", "float64"])
@pytest.mark.parametrize("present_count", [0, 1, SLICE_ROWS, SAMPLE_ROWS + 1])
def test_large_sparse_column_is_sampled_from_its_present_cells(dtype, present_count):
    column = pd.Series([1.5] * present_count + [None] * (SAMPLE_ROWS + 1), name="x").astype(dtype)
    assert list(ColumnSample(column, ValueFormat()).values) == (["1.5"] if present_count else [])


def test_fullwidth_numbers_are_parsed_and_other_digits_are_refused():
    cells = pd.Series(["\uff11\uff12", "\uff0d\uff13\uff0e\uff15", "\uff15\uff10\uff05", "7"], dtype="str", name="x")
    assert list(COLUMN_TYPES["number"].parse(cells, ValueFormat())) == [12, -3.5, 0.5, 7]
    for cell in ("\u0663", "5\u00b2"):
        with pytest.raises(StopwellError, match=r"line 3: .* not a number"):
            COLUMN_TYPES["number"].parse(cells.replace("7", cell), ValueFormat())
