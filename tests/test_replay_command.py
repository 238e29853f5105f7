import math

import pytest

from helpers import PATHS, run_cli
from stopwell import StopwellError
from stopwell.diff import replay_curves
from stopwell.diff.replay_curves import load_curve

CLEAN = "epoch,train_loss,valid_loss\n1,2.5,1.0\n2,1.5,0.8\n3,1.25,0.9\n4,1.1,0.9\n5,1.0,0.9\n"


@pytest.fixture
def file(tmp_path):
    def write_curve(content):
        (tmp_path / "curve.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / "curve.csv")

    return write_curve


def run_replay(*arguments):
    return [" ".join(line.split()) for line in run_cli("replay", *arguments).splitlines()]


def test_table_shows_stop_best_epoch_and_savings(file):
    lines = run_replay(file(CLEAN), "--patience", "2", "9", "--target", "1")
    assert lines[0] == "valid_loss (lower is better): 5 checks over 5 epochs, best 0.8 at epoch 2"
    assert {"patience 2 4 2 0.8 0 20%", "patience 9 never 2 0.8 0 0%", "target 1 1 1 1 0.2 80%"} <= set(lines)
    assert {line.split()[0] for line in lines[4:]} == {"patience", "gl", "pq", "up", "divergence", "target"}


def test_a_bare_column_needs_its_direction(file):
    with pytest.raises(SystemExit, match="--mode"):
        run_replay(file("0.5\n0.7\n0.6\n"))
    assert "best 0.7 at epoch 2" in run_replay(file("0.5\n0.7\n0.6\n"), "--mode", "max")[0]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("loss\n", "loss\n,(nats),(nats)\n"),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "Run 7, März 2026\n\n" + CLEAN.replace("\n3", "\n,,\n\n3"),
        CLEAN.replace("epoch,train_loss,valid_loss", '"Epoch", Train Loss, Valid loss'),
        "epoch,loss,val_loss\n0,2.5,1\n1,1.5,.8\n2,1.25,.9\n3,1.1,9E-1\n4,1,.9",
        "epoch,step,train_loss,val_loss\n"
        + "".join(
            f"{epoch},{epoch}9,,{valid}\n{epoch},{epoch}9,{train},\n"
            for epoch, (train, valid) in enumerate([(2.5, 1), (1.5, 0.8), (1.25, 0.9), (1.1, 0.9), (1, 0.9)])
        ),
    ],
    ids=["semicolons", "utf-16", "units", "windows", "title and gaps", "typed names", "keras", "lightning"],
)
def test_file_variant_reads_like_a_clean_file(file, content):
    clean, saved = load_curve(file(CLEAN), None, PATHS), load_curve(file(content), None, PATHS)
    assert (saved.values, saved.epochs, saved.train_losses) == (clean.values, clean.epochs, clean.train_losses)


def test_nan_is_a_check_and_an_empty_cell_is_not(file):
    curve = load_curve(file("epoch,val_loss\n1,1\n2,NA\n3,\n4,nan\n"), None, PATHS)
    assert curve.epochs == [1, 4]
    assert math.isnan(curve.values[1])


@pytest.mark.parametrize(
    ("content", "monitor", "message"),
    [
        (CLEAN, "valid_los", "Did you mean 'valid_loss'"),
        (CLEAN.replace("0.8", "oops"), None, "line 3: valid_loss is 'oops'"),
        ('epoch,val_loss\n1,2\n2,"1,234"\n', None, "line 3: .* decimals or thousands"),
        (CLEAN.replace("0.8", "0,8"), None, "line 3 has 4 cells"),
        (CLEAN + "1,2,3\n", None, "line 7 goes back from 5 to 1"),
        ("1,0.5\n2,0.4\n", None, "needs a header"),
        ("a,b\n1,2\n", None, "--monitor: a, b"),
        ("loss,Loss\n1,2\n", None, "two columns"),
        ("", None, "no rows"),
    ],
)
def test_ambiguous_file_is_refused_with_its_cause(file, content, monitor, message):
    with pytest.raises(StopwellError, match=message):
        load_curve(file(content), monitor, PATHS)


def test_oversized_file_or_unknown_source_is_refused(file, monkeypatch):
    monkeypatch.setattr(replay_curves, "MAX_FILE_BYTES", 10)
    with pytest.raises(StopwellError, match="too large"):
        load_curve(file(CLEAN), None, PATHS)
    with pytest.raises(StopwellError, match="not a file, a trained experiment or an MLflow run id"):
        load_curve("absent", None, PATHS)
