"""`stopwell predict`, on models that the real stages train."""

import io
from contextlib import chdir
from pathlib import Path

import pandas as pd
import pytest

from helpers import (
    PATHS,
    generate_params,
    load_splits,
    make_passenger_table,
    run_cli,
    run_experiment,
    run_stages,
    write_kaggle_digits,
)
from stopwell import Model
from stopwell.core import layout
from stopwell.core.files import read_json
from stopwell.data import sources
from stopwell.data.readers import delimited

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("predict")]

PARAMS = """\
datasets:
  iris: {source: iris, valid: 0.2}
  kaggle: {source: kaggle-digits}
  posts: {source: newsgroups}
experiments:
  iris: {dataset: iris, framework: torch, model: mlp, network: {hidden: [16]}}
  kaggle: {dataset: kaggle, framework: torch, model: mlp, stopping: {max_epochs: 1}}
  posts: {dataset: posts, framework: tensorflow, model: mlp, network: {hidden: [8]}}
"""
FLOWERS = "sepal length (cm),sepal width (cm),petal length (cm),petal width (cm)\n5.0,3.4,1.5,0.2\n6.4,3.2,4.5,1.5\n"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predict")
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        write_kaggle_digits(directory, train=100, test=7)
        patch.setenv("STOPWELL_DATA", str(directory))
        patch.setattr(sources, "KAGGLE_DIGITS_ROWS", {"train": 100, "test": 7})
        patch.setitem(
            sources.SOURCES, "newsgroups", lambda: {part: load_splits("topics")[part] for part in ("train", "test")}
        )
        run_stages(PARAMS)
    return directory


@pytest.fixture
def predict(study, monkeypatch):
    monkeypatch.chdir(study)
    return lambda *arguments: run_cli("predict", *arguments)


def test_rows_can_be_command_line_arguments(predict):
    assert predict("iris", "5.0,3.4,1.5,0.2", "6,4; 3,2; 4,5; 1,5") == "Id,Label\n1,setosa\n2,versicolor\n"
    header, row = predict("models/iris", "6.4 3.2 4.5 1.5", "--probabilities").splitlines()
    assert header == "Id,Label,setosa,versicolor,virginica"
    assert list(map(float, row.split(",")[2:])) == pytest.approx(
        Model("models/iris").probabilities([[6.4, 3.2, 4.5, 1.5]])[0], abs=1e-6
    )


@pytest.mark.parametrize(
    "content",
    [
        FLOWERS.partition("\n")[2],
        "0,1,2,3\n" + FLOWERS.partition("\n")[2],
        "My flowers\n\n" + FLOWERS.replace(",", ";").replace(".", ",") + ";;;\n",
        "Id,PetalWidthCm,PetalLengthCm,SepalWidthCm,SepalLengthCm,Note\r\n1,.2,1.5,3.4,5,a\r\n2,1.5,4.5,3.2,6.4,b",
    ],
    ids=["no header", "unnamed columns", "a spreadsheet's", "other order and names"],
)
def test_file_layout_does_not_change_predictions(predict, content):
    Path("clean.csv").write_text(FLOWERS)
    Path("saved.csv").write_bytes(content.encode())
    assert predict("iris", "saved.csv", "--probabilities") == predict("iris", "clean.csv", "--probabilities")


def test_texts_can_be_inline_or_files_or_a_column(predict):
    Path("post.txt").write_text("topic1n1 topic1n2\ntopic1n3")
    Path("posts.csv").write_text('Id,Text\n7,"topic2n1,\ntopic2n2"\n08,topic0n4 topic0n5\n')
    assert (
        predict("posts", "topic0n1 topic0n2 " * 99, "post.txt", "posts.csv") == "Id,Label\n1,a\npost.txt,b\n7,c\n08,a\n"
    )


def test_unlabeled_test_rows_are_submitted_but_not_scored(predict):
    assert predict("kaggle", "digit-recognizer/test.csv") == PATHS.get_submission_file("kaggle").read_text()
    assert len(PATHS.get_submission_file("kaggle").read_text().splitlines()) == 1 + 7
    assert "test" not in read_json(PATHS.get_results_directory("kaggle") / "metrics.json")
    assert "not scored" in layout.REPORT.read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["irs", "1,2,3,4"], "Choose from: iris, kaggle, posts"),
        (["iris", "1,2,3"], "needs 4 values, sepal length"),
        (["iris", "1,2,x,4"], "petal length .* is 'x'"),
        (["iris", "1,2,inf,4"], "infinite"),
        (["iris", "digit-recognizer/test.csv"], "the rows lack sepal length"),
        (["kaggle", ",".join(["0.5"] * 784)], "whole numbers from 0 to 255"),
        (["posts", "absent.txt"], "no such file"),
        (["posts", "digit-recognizer/test.csv"], "the rows lack text"),
    ],
)
def test_invalid_input_gets_a_message(predict, arguments, message):
    with pytest.raises(SystemExit, match=message):
        predict(*arguments)


def test_large_file_is_streamed_and_written_atomically(predict, monkeypatch):
    monkeypatch.setattr(delimited, "HEAD_CHARACTERS", 2000)
    monkeypatch.setattr(delimited, "BLOCK_CHARACTERS", 2000)
    block_sizes = []
    predict_scores = Model.predict_scores

    def record_block_size(model, rows):
        block_sizes.append(len(rows))
        return predict_scores(model, rows)

    monkeypatch.setattr(Model, "predict_scores", record_block_size)
    content = FLOWERS + FLOWERS.partition("\n")[2] * 999
    Path("many.csv").write_text(content)
    predict("iris", "many.csv", "-o", "predictions.csv")
    assert max(block_sizes) < 300
    Path("many.csv").write_text(content + "1,2,oops,4\n")
    with pytest.raises(SystemExit, match="line 2002"):
        predict("iris", "many.csv", "-o", "predictions.csv")
    assert Path("predictions.csv").read_text().splitlines()[-2:] == ["1999,setosa", "2000,versicolor"]


def test_formulas_are_escaped_except_in_the_submission(study_directory):
    table = make_passenger_table(120).assign(Ticket=lambda rows: "=" + rows["Ticket"])
    table["Kept"] = table["Kept"].map({True: "@yes", False: "-1"})
    submission, _ = run_experiment(generate_params(study_directory, table, "--target", "Kept"), "model: linear")
    output = pd.read_csv(io.StringIO(run_cli("predict", "e", "raw/train.csv", "--probabilities")), dtype=str)
    assert list(output) == ["Ticket", "Kept", "-1", "'@yes"]
    assert output["Ticket"].tolist() == ("'" + table["Ticket"]).tolist()
    assert set(output["Kept"]) == {"'@yes", "-1"}
    assert set(submission["Kept"]) == {"@yes", "-1"}
    assert submission["Ticket"].isin(table["Ticket"]).all()
