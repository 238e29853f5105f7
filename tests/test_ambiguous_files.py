"""An ambiguous layout or value is refused with its candidates, and `init` writes down what it inferred."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from helpers import make_passenger_table, make_png, parse_dataset_settings
from stopwell import StopwellError
from stopwell.data.columns import infer_column_type, parse_column
from stopwell.data.loader import load_dataset
from stopwell.data.parsing import ValueFormat
from stopwell.data.readers.tables import read_table
from stopwell.data.settings import Dataset
from stopwell.scaffold.init import create_study

pytestmark = pytest.mark.usefixtures("study_directory")


def load_train(train, **dataset):
    return load_dataset(Dataset(train=train, **dataset)).parts["train"]


def parse_cells(cells, **options):
    column = pd.Series(cells, dtype="str", name="x")
    value_format = ValueFormat(**options).infer_from(column.to_frame())
    return parse_column(column, infer_column_type(column, value_format).value, value_format)


def test_tied_separators_require_a_known_column_name():
    path = Path("t.csv")
    path.write_text("kind;price, EUR\n" + "a;1,5\nb;2,5\n" * 5)
    with pytest.raises(StopwellError, match=r"could be ',' .* or ';' .*`separator`"):
        read_table(path)
    assert list(read_table(path, known_names=["kind"])) == ["kind", "price, EUR"]


@pytest.mark.slow
def test_init_writes_each_files_read_options(monkeypatch):
    monkeypatch.setattr("stopwell.scaffold.init._set_up_git_and_dvc", lambda *arguments: None)
    content = make_passenger_table(60).to_csv(sep=";", decimal=",", date_format="%d/%m/%Y", index=False)
    Path("t.csv").write_text(f"Passengers\n{content}")
    test = make_passenger_table(20, seed=1)
    test.drop(columns="Kept").to_csv("u.csv", index=False)
    create_study(Path("study"), {"train": "t.csv", "test": "u.csv"}, "d", quick=True)
    params = Path("study/params.yaml").read_text()
    settings = parse_dataset_settings(params)
    assert settings["read"] == {"separator": ";", "decimal": ",", "day_first": True}
    assert "top of t.csv that are skipped" in params
    with chdir("study"):
        assert load_dataset(Dataset(**settings)).parts["test"].inputs["Fare"].tolist() == test["Fare"].tolist()


def test_conflicting_target_evidence_is_refused():
    table = make_passenger_table(60).rename(columns={"Kept": "target"})
    table.to_csv("t.csv", index=False)
    table.drop(columns="Age").to_csv("u.csv", index=False)
    with pytest.raises(StopwellError, match=r"'Age' \(the test file lacks it\) or 'target' .*`target`"):
        load_train("t.csv", test="u.csv")


def test_id_column_is_the_unique_one():
    table = make_passenger_table(60).drop(columns="Ticket")
    table.assign(customer_id=table.index * 2 // 3, order_id=table.index + 900).to_csv("t.csv")
    assert load_train("t.csv", target="Kept").schema.id_column == "order_id"


def test_date_order_is_inferred_after_a_weekday():
    assert parse_cells(["Thu 01/02/2024", "Tue 13/02/2024"]).dt.month.tolist() == [2, 2]
    with pytest.raises(StopwellError, match="`day_first`"):
        parse_cells(["Thu 01/02/2024"])


def test_ambiguous_year_position_is_refused():
    days = pd.date_range("2024-01-01", periods=90)
    assert parse_cells(days.strftime("%d/%m/%y")).tolist() == days.tolist()
    with pytest.raises(StopwellError, match=r"position of the year .*`first_year`"):
        parse_cells(days.strftime("%y/%m/%d"))


def test_numbers_with_markers_are_not_categories():
    markers = ["pending", "<0.5", "failed"]
    cells = [*(f"{value / 7:.2f}" for value in range(70)), *markers * 10]
    with pytest.raises(StopwellError, match=r"'pending', which is not a number.*`missing`.*`types`"):
        parse_cells(cells)
    assert parse_cells(cells, missing=markers).isna().sum() == 30


def write_numbered_images(directory, count=12):
    Path(directory).mkdir(parents=True)
    for index in range(count):
        Path(directory, f"{index}.png").write_bytes(make_png((index, 0, 0)))


def test_row_number_is_not_taken_for_the_file_name():
    write_numbered_images("images")
    table = pd.DataFrame({"number": range(12), "picture": range(11, -1, -1), "label": ["high"] * 6 + ["low"] * 6})
    table.to_csv("labels.csv", index=False)
    with pytest.raises(StopwellError, match=r"'number' .* or 'picture' .*`id`"):
        load_train("images", labels="labels.csv")
    rows_by_id = load_train("images", labels="labels.csv", id="picture")
    table.assign(picture=table["picture"].map("{}.png".format)).to_csv("labels.csv", index=False)
    for rows in (rows_by_id, load_train("images", labels="labels.csv")):
        assert rows.task.format_labels(rows.labels)[0] == "low"  # of 0.png


def test_ambiguous_array_label_column_requires_target():
    np.save("x.npy", np.arange(24.0).reshape(12, 2) / 5)
    table = pd.DataFrame({"species": ["a", "b"] * 6, "site": ["x", "y", "z"] * 4, "id": range(12)})
    table.drop(columns="site").to_csv("y.csv", index=False)
    assert load_train("x.npy", labels="y.csv").schema.classes == ["a", "b"]
    table.to_csv("y.csv", index=False)
    with pytest.raises(StopwellError, match=r"'species' .* or 'site' .*`target`"):
        load_train("x.npy", labels="y.csv")
    assert load_train("x.npy", labels="y.csv", target="site").schema.classes == ["x", "y", "z"]


def test_equal_sized_arrays_require_distinguishing_names():
    labels = np.arange(12) % 2
    np.savez("named.npz", y=labels, x=np.arange(12) / 5)
    assert load_train("named.npz").labels.tolist() == labels.tolist()
    np.savez("unnamed.npz", labels, np.arange(12) / 5)
    with pytest.raises(StopwellError, match="the array of inputs could be 'arr_0'"):
        load_train("unnamed.npz")


def test_only_unrelated_texts_make_the_modality_ambiguous():
    for name in ("cat", "dog"):
        write_numbered_images(f"pets/{name}")
        for stem in ("classes", *range(12)):
            Path(f"pets/{name}/{stem}.txt").write_text("0 0.5 0.5")
    assert load_train("pets").schema.modality_name == "image"
    for path in list(Path("pets").rglob("*.txt")):
        path.rename(path.with_stem(f"note-{path.stem}"))
    with pytest.raises(StopwellError, match=r"'image' \(24 files\) or 'text' \(26 files\).*`image_shape`"):
        load_train("pets")
    assert load_train("pets", image_shape=[8, 8]).schema.modality_name == "image"
