"""Each script under examples/, in a plain repository."""

import runpy
import shutil
import sys

import pytest

from helpers import REPOSITORY, run_cli

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def run_script(script, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    runpy.run_path(script, run_name="__main__")


@pytest.mark.parametrize("name", ["pytorch", "keras", "lightning", "trainer"])
def test_example_records_its_outcome_curves_and_pairing_rows(name, repository, monkeypatch):
    run_script(shutil.copy(REPOSITORY / f"examples/with_{name}.py", "train.py"), monkeypatch)
    metrics = repository.read_json(f"results/{name}/metrics.json")
    assert metrics["stop_reason"] == "plateau"
    assert repository.read_json(f"results/{name}/pairing.json")["rows"] == 450
    assert metrics["valid"]["accuracy"] > 0.9
    assert "patience 3" in run_cli("replay", name)
    assert list(repository.path.glob(f".stopwell/runs/{name}/*/weights-0.safetensors"))


@pytest.mark.parametrize(("name", "old", "new"), [("sklearn", '": 12', '": 2'), ("pytorch", '": 64', '": 1')])
def test_gate_passes_a_new_seed_and_fails_a_smaller_model(name, old, new, repository, monkeypatch):
    run_script(shutil.copy(REPOSITORY / f"examples/with_{name}.py", "train.py"), monkeypatch)
    repository.commit()
    run_script("train.py", monkeypatch, "1")
    assert "seeds: 1 before, 2 after" in run_cli("diff", "--check")
    repository.edit("train.py", old, new)
    with pytest.raises(SystemExit, match="is stale"):
        run_cli("diff", "--check")
    run_script("train.py", monkeypatch)
    with pytest.raises(SystemExit, match="is worse"):
        run_cli("diff", "--check")
