"""Which files of custom/ a model holds, and how its code finds them from any working directory."""

import os
import shutil
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from helpers import make_passenger_table, run_experiment
from stopwell import Model, StopwellError
from stopwell.core import user_code

DATA_FILES = [
    *("net.json", "mine.yaml", "small-3.npy", "tables/a.csv", "tables/b.csv", "tables/deep/c.csv"),
    *("service-account.json", "keys/token.txt", "keys/net.json", "export.csv", ".env", "2024/private.txt"),
]
TABLES = {"tables/a.csv", "tables/b.csv"}
TRANSFORMER = """
import os
from pathlib import Path

class Shift:
    def __init__(self, path="custom/offset.txt"):
        self.path = path

    def fit(self, table, labels):
        pass

    def transform(self, table):
        return table.assign(Fare=table["Fare"] + float(Path(self.path).read_text()))
"""


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def train_with_transformer(transformer):
    make_passenger_table(120).to_csv("raw/t.csv", index=False)
    experiment = f"model: boosting, transformer: {transformer}, stopping: {{max_steps: 5}}"
    run_experiment("datasets: {d: {train: raw/t.csv, target: Kept}}", experiment)


@pytest.mark.parametrize(
    ("source", "arguments", "expected"),
    [
        ("", {}, set()),
        ("'''Reads service-account.json.'''  # and export.csv", {}, set()),
        ("x = ['*', '.', 'env', '.*', 'custom', '.json']", {}, set()),
        ("Path(__file__).with_name('net.json')", {}, {"net.json"}),
        ("open('custom/tables/a.csv')", {}, {"tables/a.csv"}),
        ("open(HERE / 'keys' / 'net.json')", {}, {"keys/net.json", "net.json"}),
        ("Path(__file__).with_suffix('.yaml')", {}, {"mine.yaml"}),
        ("load(f'{size}-{fold}.npy')", {"size": "small"}, {"small-3.npy"}),
        ("load('small-%d.npy' % fold)", {}, {"small-3.npy"}),
        ("open(name + '.json')", {"name": "net"}, {"net.json"}),
        ("", {"paths": [{"first": "custom/net.json"}]}, {"net.json"}),
        ("(HERE / 'tables').glob('*.csv')", {}, TABLES),
        ("glob('custom/tables/*')", {}, TABLES),
        ("HERE.glob('*.csv')", {}, {"export.csv"}),
        ("HERE.rglob('*.csv')", {}, {*TABLES, "tables/deep/c.csv", "export.csv"}),
        ("load(HERE / 'tables')", {}, {*TABLES, "tables/deep/c.csv"}),
        ("DATA_FILES = ['.env', 'tables/*']", {}, {".env", *TABLES}),
    ],
)
def test_model_holds_only_the_files_that_are_referred_to(tmp_path, source, arguments, expected):
    write_files(tmp_path, dict.fromkeys(DATA_FILES, "") | {"mine.py": source})
    files = user_code.list_model_files([user_code.ImportSpec(use="mine:Net", args=arguments)], tmp_path)
    assert {file.relative_to(tmp_path).as_posix() for file in files} == {"mine.py", *expected}


def test_module_that_is_imported_by_name_is_followed(tmp_path):
    sources = {"mine.py": "import importlib\nimportlib.import_module(f'parts.{kind}')", "passwords.py": ""}
    write_files(tmp_path, sources | {"parts/wide.py": "open('net.json')", "parts/narrow.py": "", "net.json": ""})
    files = user_code.list_model_files([user_code.ImportSpec(use="mine:Net", args={"kind": "wide"})], tmp_path)
    assert {file.name for file in files} == {"mine.py", "wide.py", "net.json"}


@pytest.mark.parametrize(
    "statement",
    [
        "path = 'custom/more/value.txt'",
        "path = './custom/more/value.txt'",
        "name = 'value'; path = f'custom/more/{name}.txt'",
        "path = 'custom/%s/value.txt' % 'more'",
        "path = Path('custom') / 'more' / 'value.txt'",
        "path = os.path.join('custom', 'more', 'value.txt')",
        "ROOT = 'custom'; path = f'{ROOT}/more/value.txt'",
        "ROOT = 'custom'; path = ROOT + '/more/value.txt'",
        "path = (lambda root='custom': Path(root, 'more/value.txt'))()",
        "(path,) = glob.glob('custom/*/*.txt')",
    ],
)
def test_relative_path_opens_the_copy_in_the_model(study_directory, statement):
    source = f"import glob, os\nfrom pathlib import Path\n{statement}\n"
    source += "def read(): return Path(path).read_text(), os.getcwd(), 'custom', 'custom/label'"
    write_files(study_directory / "model/custom", {"reader.py": source, "more/value.txt": "stored"})
    write_files(study_directory / "custom", {"more/value.txt": "edited"})
    with user_code.IsolatedImporter(study_directory / "model/custom").activate():
        assert user_code.import_callable("reader:read")() == ("stored", str(study_directory), "custom", "custom/label")
    assert not list(study_directory.rglob("__pycache__"))


@pytest.mark.slow
@pytest.mark.parametrize("transformer", ["'mine:Shift'", "{use: 'mine:Shift', args: {path: custom/other.txt}}"])
def test_stored_model_predicts_elsewhere_without_secrets_or_chdir(study_directory, tmp_path_factory, transformer):
    files = {"mine.py": TRANSFORMER, "offset.txt": "1", "other.txt": "2", "service-account.json": "{}"}
    write_files(study_directory / "custom", files)
    train_with_transformer(transformer)
    assert not list(Path("models").rglob("service-account.json"))

    rows = make_passenger_table(20, seed=1)
    expected = Model("models/e").probabilities(rows)
    with chdir(tmp_path_factory.mktemp("elsewhere")), mock.patch.object(os, "chdir", side_effect=AssertionError):
        assert (Model(shutil.copytree(study_directory / "models/e", "copy")).probabilities(rows) == expected).all()


@pytest.mark.slow
def test_missing_model_file_error_names_the_fix(study_directory):
    source = TRANSFORMER.replace("Path(self.path)", "Path(__file__).with_name('txt.neddih'[::-1])")
    write_files(study_directory / "custom", {"mine.py": source, "hidden.txt": "1"})
    with pytest.raises(StopwellError, match=r"hidden\.txt.*DATA_FILES"):
        train_with_transformer("'mine:Shift'")
