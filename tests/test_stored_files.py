"""Atomic writes, and files that cannot be read."""

import numpy as np
import pytest

from stopwell import StopwellError
from stopwell.core import files
from stopwell.records.run import Record


def test_failed_write_keeps_the_old_file(tmp_path):
    files.write_text(tmp_path / "file", "old")
    with pytest.raises(OSError, match="full"), files.write_atomically(tmp_path / "file") as temporary:
        temporary.write_text("ha")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_newer_or_damaged_file_is_refused(tmp_path):
    files.write_json(tmp_path / "new.json", {"format": 99})
    files.write_arrays(tmp_path / "new", {"a": np.zeros(1)}, format=99)
    for read, name in ((Record.read, "new.json"), (files.read_arrays, "new")):
        with pytest.raises(StopwellError, match="Upgrade Stopwell"):
            read(tmp_path / name)
    with pytest.raises(StopwellError, match="cannot read"):
        files.read_arrays(tmp_path / "new.json")
