"""The read options that were inferred from a dataset's files, as `init` writes them into params.yaml."""

from stopwell.core.candidates import Candidate
from stopwell.data.parsing import ValueFormat
from stopwell.data.readers.dispatch import RawDataset


def list_read_settings(
    train: RawDataset, test: RawDataset | None, value_format: ValueFormat
) -> dict[tuple[str, ...], Candidate[object]]:
    """Return the entries of `read` and `read_test` that differ from a plain CSV file's. `value_format` is `train`'s."""
    settings: dict[tuple[str, ...], Candidate[object]] = {("read", key): chosen for key, chosen in train.layout.items()}
    if value_format.decimal == ",":
        settings["read", "decimal"] = Candidate(",", "some of the numbers allow no other reading")
    if value_format.day_first is not None:
        settings["read", "day_first"] = Candidate(value_format.day_first, "some of the dates allow no other reading")
    if test:  # `read_test` inherits from `read`, so only a difference is written
        comma = Candidate(",", "the test file does not use the training file's")
        test_separator = test.layout.get("separator", comma)
        if test_separator.value != train.layout.get("separator", comma).value:
            settings["read_test", "separator"] = test_separator
    return settings
