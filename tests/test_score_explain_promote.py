"""`stopwell score`, `explain` and `promote`, and the warning of drift, on data whose answers are planted."""

import re
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score

from helpers import REPOSITORY, Project, make_passenger_table, run_cli, run_stages
from stopwell import Model
from stopwell.data.rows import Rows

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("after")]

TREES = "framework: lightgbm, model: boosting"
PARAMS = f"""
datasets: {{d: {{train: raw/t.csv, target: Kept, id: Ticket, metric: auc}}}}
experiments:
  trees: {{dataset: d, {TREES}, folds: 3, stopping: {{max_steps: 80}}}}
  net: {{dataset: d, framework: torch, model: mlp, folds: 2, stopping: {{max_steps: 80}}}}
  poor: {{dataset: d, {TREES}, folds: 2, network: {{min_leaf_rows: 900}}}}
blends: {{both: {{dataset: d, of: [trees, net]}}}}
"""


def make_planted_table(count, seed):
    """The fare, the deck and a word decide, but for those who travel alone on the lower deck."""
    table, random = make_passenger_table(count, seed), np.random.default_rng(seed + 9)
    words = random.choice([f"word{n}" for n in range(60)], (count, 4))
    words[urgent := random.random(count) < 0.2, 0] = "urgent"
    hopeless = (table["Deck"] == "stern") & (random.random(count) < 0.4)
    return table.assign(Note=list(map(" ".join, words)), Kept=(table["Kept"] | urgent) ^ hopeless)


@pytest.fixture(scope="module", autouse=True)
def study(tmp_path_factory):
    with chdir(directory := tmp_path_factory.mktemp("after")), mock.patch.dict("os.environ", STOPWELL_WORKERS="1"):
        Path("raw").mkdir()
        make_planted_table(1200, 0).to_csv("raw/t.csv", index=False)
        make_planted_table(400, 1).to_csv("new.csv", index=False)
        run_stages(PARAMS)
        yield Project(directory)


def test_score_gives_intervals_and_a_paired_verdict():
    new = pd.read_csv("new.csv")
    accuracy = accuracy_score(new["Kept"], Model("blends/both").predict(new))
    assert re.search(rf"accuracy +{accuracy:.2%} \([\d.]+% to [\d.]+%\)", run_cli("score", "new.csv"))
    new.rename(columns=str.upper).to_csv("other.csv", sep=";", decimal=",", index=False)
    assert "poor is worse: auc -" in run_cli("score", "both", "models/poor", "other.csv", "--metric", "ROC AUC")
    new.drop(columns="Kept").to_csv("bare.csv", index=False)
    with pytest.raises(SystemExit, match="no column Kept"):
        run_cli("score", "trees", "bare.csv")
    with pytest.raises(SystemExit, match="holds its own labels"):
        run_cli("score", "trees", "bare.csv", "--labels", "new.csv")


def test_score_excludes_training_rows(tmp_path):
    copy = shutil.copytree("blends/both", tmp_path / "a/b/model")
    table = pd.read_csv("raw/t.csv")
    pd.concat([table[table["Ticket"].isin(Rows.load(Path("data/d/train.arrow")).ids)], pd.read_csv("new.csv")]).to_csv(
        "mixed.csv", index=False
    )
    for model in ("both", copy):
        assert "On 400 rows" in run_cli("score", model, "mixed.csv")
    pd.read_csv("mixed.csv")[:-400].to_csv("seen.csv", index=False)
    output = run_cli("score", "trees", "poor", "seen.csv")
    assert "so these scores are optimistic" in output
    assert " to " not in output and "is worse" not in output
    assert re.search(r"-\nauc ", run_cli("score", copy, "new.csv"))


@pytest.mark.parametrize("name", ["trees", "net", "both"])
def test_explain_finds_the_planted_columns_word_and_slice(name):
    columns, words, slices = (part.splitlines()[2:] for part in run_cli("explain", name).split("\n\n")[2::2])
    lows = {line.split()[0]: float(line.split()[2]) for line in columns}
    assert next(iter(lows)) == "Fare" and min(lows["Deck"], lows["Note"]) > 0
    assert max(lows[noise] for noise in ("Age", "Alone", "Booked")) < 0.01
    assert words[0].split()[:2] == ["urgent", "True"]
    assert slices[0].startswith("Deck is stern") and slices[0].endswith("yes")


def test_row_is_explained_by_id_or_by_cells():
    row = make_planted_table(1200, 0).query("Fare < 20 and Deck == 'lower' and Note.str.contains('urgent')").iloc[:1]
    row.to_csv("row.csv", index=False)
    reasons = run_cli("explain", "trees", "--row", row["Ticket"].item())
    assert reasons == run_cli("explain", "trees", "--row", "row.csv")
    assert "answers True" in reasons and re.search(r'"urgent" +\+', reasons) and re.search(r"Fare = \S+ +-", reasons)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, ""),
        ({"Fare": lambda table: table["Fare"] * 60}, "Fare is mostly"),
        ({"Age": np.nan}, "Age is empty in 100%"),
        ({"Deck": lambda table: table["Deck"].str[0]}, "Deck holds"),
        ({"Booked": "2031-01-01"}, ""),
    ],
)
@pytest.mark.parametrize("command", ["predict", "score"])
def test_drifted_or_empty_column_is_named(command, change, warning, capsys):
    pd.read_csv("new.csv").assign(**change).to_csv("drifted.csv", index=False)
    run_cli(command, "drifted.csv")
    lines = capsys.readouterr().err.splitlines()
    assert [warning in line for line in lines] == [True] * bool(warning)


def test_predict_defaults_to_the_submitted_model():
    assert run_cli("predict", "new.csv") == run_cli("predict", "both", "new.csv")
    with pytest.raises(SystemExit, match="tres is not a trained experiment"):
        run_cli("predict", "tres", "new.csv")


PROMOTE = """
from unittest import mock
import mlflow, pandas, pytest
from helpers import run_cli
from stopwell import Model
with mock.patch("stopwell.tracking.promotion.list_current_parts", lambda *_: ["evaluation"]):  # there is no dvc.lock
    assert "both is now version 1 of d" in run_cli("promote")
    assert "already" in run_cli("promote")
    with pytest.raises(SystemExit, match="it is worse"):
        run_cli("promote", "poor")
    assert "models:/other@next" in run_cli("promote", "poor", "--name", "other", "--alias", "next")
    served, rows = mlflow.pyfunc.load_model("models:/d@champion"), pandas.read_csv("new.csv")
    assert list(served.predict(rows)) == list(Model("blends/both").predict(rows))
    assert "Fare" in served.metadata.signature.inputs.input_names()
    assert "valid_accuracy" in mlflow.MlflowClient().get_model_version_by_alias("d", "champion").tags
    assert "version 2" in run_cli("promote", "poor", "--force")
"""


def test_promote_registers_and_gates(study):
    study.run(sys.executable, "-c", PROMOTE, PYTHONPATH=f"{REPOSITORY / 'tests'}:{REPOSITORY / 'src'}")
