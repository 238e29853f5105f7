"""The task, the label separator and the positive class: inferred where one candidate is clear, and else refused."""

import json
import re
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML
from sklearn import metrics

from helpers import PATHS, generate_params, parse_dataset_settings, run_experiment
from stopwell import StopwellError
from stopwell.core.yaml_locations import format_inline_yaml
from stopwell.data.loader import load_dataset
from stopwell.data.settings import Dataset
from stopwell.evaluation.submission import write_submission
from stopwell.records.sample_submission import SampleSubmission

pytestmark = pytest.mark.usefixtures("study_directory")

COMPASS = ["North", "North East", "East", "South East", "South", "South West", "West", "North West"]
GENRES = ["drama", "comedy", "action"]
SUBGENRES = ["horror", "romance", "war", "crime"]
LANGUAGES = ["c", "c#", "c++", "java"]
FILM_TYPES = ["Drama", "Science Fiction", "Short Film", "War"]


def make_features(row_count=300):
    return pd.DataFrame(np.random.default_rng(0).normal(size=(row_count, 2)).round(3), columns=["a", "b"])


def load_rows(table, target="y", **dataset):
    table.to_csv("t.csv", index=False)
    return load_dataset(Dataset(train="t.csv", target=target, **dataset)).parts["train"]


def load_cells(cells, **dataset):
    return load_rows(make_features().assign(y=np.resize(cells, 300)), **dataset)


def list_subsets(labels, sizes=(1, 2, 3)):
    return [list(subset) for size in sizes for subset in combinations(labels, size)]


@pytest.mark.parametrize(
    "classes",
    [
        COMPASS,
        [*COMPASS, "North North East", "East North East", "South South West", "West North West"],
        ["red", "orange", "yellow", "green", "red orange", "yellow orange", "yellow green"],
        list(map(" ".join, product(["light", "dark"], ["red", "blue", "green"], ["shirt", "hat", "sock"]))),
        list(map("|".join, product(["red", "blue", "green"], ["small", "medium", "large"]))),
        ["sand", "loam", "clay", "silt", "sandy loam", "clay loam", "silt loam", "sandy clay", "sandy clay loam"],
        ["A", "A+", "A-", "B", "B+", "AB+", "O+"],
        ["Portland, OR", "Portland, ME", "Salem, OR", "Salem, MA"],
        ["[0, 10]", "[10, 20]", "[20, 30]", "[30, 40]"],
    ],
)
def test_compound_names_are_classes(classes):
    assert load_cells(classes).schema.classes == sorted(classes)


@pytest.mark.parametrize(
    ("lists", "separator"),
    [
        (list_subsets(LANGUAGES), " "),
        (list_subsets(LANGUAGES), ","),
        (list_subsets(FILM_TYPES), "; "),
        (list_subsets(FILM_TYPES), " + "),
        (list_subsets(SUBGENRES + GENRES, (2, 3)), " "),
        (list_subsets(["3", "8", "20", "41", "7"], (2, 3)), " "),
        (list_subsets(GENRES, (1, 2)), " "),
        ([[genre, *others] for genre in GENRES for others in list_subsets(SUBGENRES, (0, 1, 2))], "|"),
    ],
)
@pytest.mark.parametrize("task", [None, "multilabel"])
def test_lists_give_their_labels(lists, separator, task):
    rows = load_cells(list(map(separator.join, lists)), task=task)
    decoded = [set(np.array(rows.task.classes)[row == 1]) for row in rows.labels[: len(lists)]]
    assert decoded == list(map(set, lists))


@pytest.mark.parametrize("form", ["parquet", "jsonl", "python", "numpy"])
def test_quoted_lists_keep_commas_and_accents_in_their_labels(form):
    labels = ["Action, Adventure", "Children's", "Comédie", "War"]
    table = make_features(14).assign(y=list_subsets(labels))
    table = pd.concat([table.assign(a=table["a"] + offset) for offset in range(3)])
    path = f"t.{form}" if form in ("parquet", "jsonl") else "t.csv"
    if form == "parquet":
        table.to_parquet(path, index=False)
    elif form == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        table.assign(y=table["y"].map(str if form == "python" else np.array).map(str)).to_csv(path, index=False)
    rows = load_dataset(Dataset(train=path, target="y")).parts["train"]
    assert rows.task.classes == labels
    assert rows.task.format_labels(rows.labels) == table["y"].map(";".join).tolist()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (GENRES + list(map("|".join, product(GENRES, SUBGENRES))), "'classification' .* or 'multilabel' .*`task`"),
        ([*COMPASS, "Central", "North Central", "Central East"], "'classification' .* or 'multilabel' .*`task`"),
        (["a", "b", "c", "a,b", "a,c", "b,c", "a,b,c", "a;c"], "could be ',' .* or ';' .*`label_separator`"),
    ],
)
def test_ambiguous_cells_are_refused_with_both_readings(cells, message):
    with pytest.raises(StopwellError, match=message):
        load_cells(cells)


def test_a_stated_label_separator_implies_the_task(study_directory):
    table = make_features().assign(label=np.resize(list(map("/".join, list_subsets(FILM_TYPES))), 300))
    dataset = parse_dataset_settings(generate_params(study_directory, table, "--label-separator", "/"))
    assert load_dataset(Dataset(**dataset)).parts["train"].task.classes == FILM_TYPES


def test_init_writes_each_inference_with_its_reason(study_directory):
    table = make_features().assign(label=np.resize(list(map("|".join, list_subsets(GENRES))), 300))
    params = generate_params(study_directory, table.assign(order_date=45000 + table.index // 3))
    assert "target: label  # it is named as a target" in params
    assert "task: multilabel  # '|' splits 7 distinct cells into 3 labels" in params
    assert "order_date: date  # its name and the range" in params
    assert parse_dataset_settings(params)["label_separator"] == "|"


def test_many_unordered_integers_are_ambiguous():
    table = make_features(1500)
    bins = pd.qcut(table["a"], 30, labels=False)
    assert load_rows(table.assign(y=100 + 7 * bins)).schema.task == "regression"
    with pytest.raises(StopwellError, match=r"'regression' .* or 'classification' \(neighbouring numbers"):
        load_rows(table.assign(y=(100 + 7 * np.random.default_rng(0).permutation(30))[bins]))


def test_name_with_class_and_count_words_is_ambiguous():
    with pytest.raises(StopwellError, match=r"named as a class.*named as an amount"):
        load_rows(make_features().assign(species_count=np.arange(300) % 7), "species_count")


@pytest.mark.parametrize(("name", "class_count"), [("category_id", 5), ("zone", 3), ("sold", 2)])
def test_classes_among_several_targets_need_an_explicit_task(name, class_count):
    table = make_features().assign(price=lambda rows: 3 * rows["a"], **{name: np.arange(300) % class_count})
    with pytest.raises(StopwellError, match=f"{name} holds classes"):
        load_rows(table, ["price", name])
    assert load_rows(table, ["price", name], task="regression").schema.targets == ["price", name]


def test_x_is_no_tick_beside_another_value():
    table = make_features().assign(axis=np.resize(["x", "y"], 300), sold=np.arange(300) % 2)
    with pytest.raises(StopwellError, match="axis holds classes"):
        load_rows(table, ["axis", "sold"])


def test_the_label_limit_holds_for_flag_columns(monkeypatch):
    monkeypatch.setattr("stopwell.tasks.multilabel.MAX_CLASSES", 2)
    table = make_features().assign(x=np.arange(300) % 2, y=lambda rows: 1 - rows["x"], z=lambda rows: rows["a"] > 0)
    with pytest.raises(StopwellError, match="3 labels, but there must be 2 to 2"):
        load_rows(table, ["x", "y", "z"])


def test_na_is_a_class_unless_it_marks_missing_numbers(study_directory):
    table = make_features().assign(label=np.resize(["EU", "NA", "SA"], 300))
    assert "3 classes" in generate_params(study_directory, table)
    table["b"] = table["b"].astype(str).mask(table.index < 5, "NA")
    with pytest.raises(SystemExit, match=r"NA in label could be 'a class' .* or 'a missing label'"):
        generate_params(study_directory, table)
    assert "2 classes" in generate_params(study_directory, table, "--missing", "NA")
    assert "3 classes" in generate_params(study_directory, table, "--label-map", "NA", "NA")


@pytest.mark.parametrize(("options", "markers"), [([], "[NA]"), (["--missing", "-999"], "['-999', NA]")])
def test_rare_na_label_in_rows_that_lack_numbers_is_missing(study_directory, options, markers):
    table = make_features().assign(label=np.resize(["MALE", "FEMALE"], 300))
    table["label"] = table["label"].mask(table.index < 10, "NA")
    table["b"] = table["b"].astype(str).mask((table.index < 4) | (table.index > 294), "NA")
    params = generate_params(study_directory, table, *options)
    assert "2 classes" in params
    assert f"missing: {markers}  # few rows have NA as their label" in params


def test_frequent_na_label_is_ambiguous_even_if_its_rows_lack_a_number(study_directory):
    table = make_features().assign(label=np.resize(["EU", "NA", "SA"], 300))
    table["b"] = table["b"].astype(str).mask(table["label"] == "NA", "NA")
    with pytest.raises(SystemExit, match="NA in label could be"):
        generate_params(study_directory, table)


def test_id_is_the_most_distinct_column_and_its_comment_names_equal_ones(study_directory):
    ids = np.arange(300)
    table = make_features().assign(customer_id=ids.clip(5), order_id=ids + 7, invoice_id=ids + 9, label=ids % 2)
    id_line = re.search(r"\n +id: .*", generate_params(study_directory, table))[0]
    assert re.search(r"id: order_id  # .*; invoice_id would identify the rows as well", id_line)


@pytest.mark.parametrize(
    ("classes", "metric", "expected"),
    [
        (["yes", *["no"] * 5], None, {"positive": "yes", "metric": "f1"}),
        (["True", "False"], None, {"positive": "True", "metric": "accuracy"}),
        (["0", *["1"] * 5], "auc", {"positive": "1", "metric": "auc"}),
        (["0", *["1"] * 5], None, {"positive": None, "metric": "macro_f1"}),
        (["yes", *["no"] * 5], "balanced_accuracy", {"positive": None, "metric": "balanced_accuracy"}),
        (["cat", "dog"], "recall", {"positive": None, "metric": "recall"}),
    ],
)
def test_positive_class_is_inferred_unless_the_metric_is_macro(study_directory, classes, metric, expected):
    table = make_features().assign(label=np.resize(classes, 300))
    dataset = parse_dataset_settings(
        generate_params(study_directory, table, "--quick", *(["--metric", metric] if metric else []))
    )
    assert {key: dataset.get(key) for key in expected} == expected
    assert load_dataset(Dataset(**dataset)).parts["train"].schema.positive == expected["positive"]


@pytest.mark.parametrize("text", ["yes", "No", "off", "y", "1_000", "12:30", "2024-01-13", "09", "1e3", "~", "a b"])
def test_inline_string_round_trips_in_both_yaml_versions(text):
    document = format_inline_yaml({text: [text]})
    assert yaml.safe_load(document) == YAML(typ="safe", pure=True).load(document) == {text: [text]}


@pytest.mark.parametrize(("positive", "expected"), [(True, "Yes"), (False, "No")])
def test_a_boolean_names_the_class_that_means_it(positive, expected):
    assert load_cells(["Yes", "No"], positive=positive).schema.positive == expected


def test_positive_is_refused_for_more_than_two_classes():
    with pytest.raises(StopwellError, match="this is for two classes"):
        load_cells(GENRES, positive="drama")


@pytest.mark.slow
def test_recall_refers_to_the_inferred_positive_class():
    table = make_features(600)
    noise = np.random.default_rng(1).normal(size=600)
    table.assign(y=np.where(table["a"] + noise > 1, "yes", "no")).to_csv("raw/t.csv", index=False)
    _, results = run_experiment("datasets: {d: {train: raw/t.csv, target: y, metric: auc}}", "model: linear")
    rows = pd.read_csv("predictions/e.csv")
    expected = metrics.recall_score(rows["actual"], rows["predicted"], pos_label="yes")
    assert results["valid"]["recall"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_non_negative_target_gets_non_negative_predictions():
    table = make_features().assign(count=lambda rows: (20 * rows["a"]).clip(lower=0.5), change=lambda rows: rows["b"])
    table.to_csv("raw/t.csv", index=False)
    submission, _ = run_experiment("datasets: {d: {train: raw/t.csv, target: [count, change]}}", "model: linear")
    assert submission["count"].min() == 0
    assert submission["change"].min() < 0


WORDS = st.sampled_from(["north", "east", "c++", "very", "a,b", "x|y", "7", "é"])
CELLS = st.builds(str.join, st.sampled_from([" ", ",", "|", "; "]), st.lists(WORDS, min_size=1, max_size=3))


@settings(max_examples=40)
@given(cells=st.lists(CELLS, min_size=3, max_size=12, unique=True), seed=st.integers(0, 99))
def test_every_submitted_label_exists_in_training(tmp_path_factory, cells, seed):
    path = tmp_path_factory.getbasetemp() / "labels.jsonl"
    path.write_text("".join(json.dumps({"a": row, "label": cell}) + "\n" for row, cell in enumerate(cells * 3)))
    try:
        rows = load_dataset(Dataset(train=str(path), target="label", metric="accuracy")).parts["train"]
    except StopwellError as error:
        assert "could be" in str(error) or "trailing punctuation" in str(error)
        return
    task = rows.task
    scores = np.random.default_rng(seed).normal(size=(30, task.outputs))
    sample = SampleSubmission(["label"], None, [], "label", [])
    columns = task.format_submission(sample, scores, task.decide(scores, None))
    assert not task.find_unknown_labels(sample, columns)
    if separator := task.schema.separator:
        training_labels = {label.strip() for cell in cells for label in cell.split(separator)}
        assert {label for cell in columns[0] if cell for label in cell.split(separator)} <= training_labels
    else:
        assert set(columns[0]) <= set(cells)


@pytest.mark.slow
def test_submission_with_an_unknown_label_is_not_written(monkeypatch):
    make_features().assign(y=np.resize(COMPASS, 300)).to_csv("raw/t.csv", index=False)
    run_experiment("datasets: {d: {train: raw/t.csv, target: y}}", "model: linear")
    PATHS.get_submission_file("e").unlink()

    def reverse_words(task, decisions):
        return [" ".join(task.classes[index].split()[::-1]) for index in decisions]

    monkeypatch.setattr("stopwell.tasks.classification.Classification.format_labels", reverse_words)
    with pytest.raises(StopwellError, match=r"would hold '(East|West) (North|South)'"):
        write_submission("e", "d", PATHS.get_predictions_file("e"), PATHS)
    assert not PATHS.get_submission_file("e").exists()
