"""`stopwell.fit` through real DVC: in a Jupyter kernel, and interrupted inside the caller's repository."""

import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import stopwell
from helpers import REPOSITORY, Project, make_passenger_table, wait_until
from stopwell.scaffold.portfolio import Portfolio

pytestmark = pytest.mark.slow

CALLBACK_SOURCE = """
import pathlib, time
import stopwell

class Pause(stopwell.Callback):
    def on_check(self, state):
        if pathlib.Path("pause").exists():
            pathlib.Path("paused").touch()
            time.sleep(60)
"""


@pytest.mark.extended
def test_notebook_ranks_a_forest_xgboost_and_the_blend_in_a_kernel_that_is_not_on_path(tmp_path, monkeypatch):
    pytest.importorskip("xgboost")
    monkeypatch.setenv("PATH", str(Path(shutil.which("git")).parent))
    monkeypatch.setenv("STOPWELL_TRACKING", "off")
    assert not shutil.which("stopwell")
    notebook = nbformat.read(REPOSITORY / "examples/leaderboard.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell("study.leaderboard().to_json('board.json', orient='index')"))
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()

    board = Project(tmp_path).read_json("board.json")
    assert {"forest", "xgboost", "blend"} <= set(board)
    compared = [row for row in board.values() if row["verdict"] != "submitted"]
    assert len(compared) == len(board) - 1
    assert all(row["low"] <= row["difference"] <= row["high"] for row in compared)
    outputs = {cell.source.splitlines()[0]: cell.get("outputs") for cell in notebook.cells}
    assert "] train forest" in "".join(output["text"] for output in outputs["study = stopwell.fit("])
    assert "Leaderboard" in outputs["study"][0]["data"]["text/html"]

    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    (study,) = map(Project, tmp_path.glob("stopwell-studies/target-*"))
    assert study.repro() == set()


def test_interrupted_fit_resumes_and_leaves_the_caller_unharmed(repository, monkeypatch, capsys):
    portfolio = Portfolio({"linear": {"framework": "sklearn", "model": "linear"}}, has_blend=False)
    monkeypatch.setattr("stopwell.scaffold.params_generator.build_portfolio", lambda *arguments, **keywords: portfolio)
    directory = repository.path / "ml"
    table = make_passenger_table(100)
    trees = {"framework": "lightgbm", "model": "boosting", "callbacks": ["pausing:Pause"]}

    def run_fit():
        return stopwell.fit(table, "Kept", directory="ml", estimators={"trees": trees})

    def interrupt_when_paused():
        wait_until((directory / "paused").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def get_caller_state():
        return Path.cwd(), dict(os.environ), signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    caller_state = get_caller_state()
    with pytest.raises(stopwell.StopwellError, match=r"(?s)the stage check failed.*No module named 'pausing'"):
        run_fit()
    (directory / "custom/pausing.py").write_text(CALLBACK_SOURCE)
    (directory / "pause").touch()
    threading.Thread(target=interrupt_when_paused, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run_fit()
    assert "train linear" in capsys.readouterr().out

    (directory / "pause").unlink()
    assert set(run_fit().leaderboard().index) == {"linear", "trees"}
    assert "train linear" not in capsys.readouterr().out
    assert "nfiles: 1" in (directory / "raw/ml.dvc").read_text()
    assert get_caller_state() == caller_state
    assert table.equals(make_passenger_table(100))
    assert repository.run("git", "status", "--porcelain") == "?? ml/\n"

    Project(directory).edit("params.yaml", "model: linear", "model: linear\n    seed: 3")
    with pytest.warns(UserWarning, match="The results of linear are stale"):
        stopwell.Study(directory).leaderboard()
