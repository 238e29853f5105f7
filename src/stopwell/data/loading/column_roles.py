"""Step 2: resolve the settings that name columns, and infer the targets if none are stated."""

from dataclasses import dataclass, replace

from stopwell.core.candidates import Candidate
from stopwell.core.errors import SettingError, prefix_errors
from stopwell.core.names import match_names
from stopwell.data.headers import align_column_names, has_header
from stopwell.data.loading.files import DatasetFiles, InferredSettings
from stopwell.data.parsing import to_stripped_strings
from stopwell.data.roles import find_column, find_sample_id_column, infer_targets
from stopwell.data.settings import Dataset

ROLE_KEYS = ("id", "group", "time", "weight")
HEADER_CHECK_ROWS = 1000


@dataclass(frozen=True)
class ColumnRoles:
    """Columns by role, spelt as in the training file."""

    targets: list[str]
    ignored: list[str]
    types: dict[str, str]
    """The column types that the user has stated."""
    id: str | None = None
    group: str | None = None
    time: str | None = None
    weight: str | None = None

    @property
    def by_setting(self) -> dict[str, str]:
        """The column for each of `ROLE_KEYS` that has one."""
        return {key: getattr(self, key) for key in ROLE_KEYS if getattr(self, key) is not None}


def assign_column_roles(dataset: Dataset, files: DatasetFiles) -> tuple[ColumnRoles, InferredSettings]:
    """Return the roles, and the setting `target` if it was inferred."""
    train = files.train
    columns = {key: find_column(train.table, getattr(dataset, key), key) for key in ROLE_KEYS if getattr(dataset, key)}
    if train.id_column:
        columns.setdefault("id", train.id_column)
    ignored = [find_column(train.table, name, "ignore") for name in dataset.ignore]
    types = {
        find_column(train.table, name, "types"): type_name
        for name, type_name in dataset.validate_column_types().items()
    }

    targets, inferred_settings = _find_targets(dataset, files, {*columns.values(), *ignored, train.text_column or ""})
    if columns.get("weight") in targets:
        raise SettingError(f"{columns['weight']} is the target, so it cannot weight the rows.", "weight")
    if dataset.read.header is None and not train.target:
        first_labels = to_stripped_strings(train.table[targets[0]].head(HEADER_CHECK_ROWS))
        if first_labels.eq(targets[0]).sum() > 1:
            raise SettingError(
                f"{targets[0]!r} is also a label, so the first line may be a row. Set `header` to true or false.",
                "read",
            )
    return ColumnRoles(targets, ignored, types, **columns), inferred_settings


def _find_targets(dataset: Dataset, files: DatasetFiles, excluded: set[str]) -> tuple[list[str], InferredSettings]:
    """Return the target columns. `excluded` are the columns that have another role."""
    train = files.train
    if train.target:
        return [train.target], {}
    if excluded.issuperset(train.table.columns):
        raise SettingError(
            "the training rows have no labels. Put them in a directory per class, or name a file of labels.", "labels"
        )
    if dataset.targets:
        return list(dict.fromkeys(find_column(train.table, name, "target") for name in dataset.targets)), {}

    test = files.test
    test_columns = test.table.columns if test and has_header(test.table) and not test.id_column else None
    sample_columns = [] if files.sample is None else list(files.sample.columns)
    with prefix_errors(files.paths["train"]):
        candidate = infer_targets(train.table, test_columns, sample_columns, excluded)
    targets = candidate.value
    return targets, {("target",): Candidate(targets if len(targets) > 1 else targets[0], candidate.evidence)}


def align_test_columns(files: DatasetFiles, targets: list[str]) -> DatasetFiles:
    """Return `files` with the test table's unnamed columns, and its labels, named as in the training table."""
    if files.test is None:
        return files
    table = files.test.table
    if not has_header(table):
        names = list(files.train.table.columns)
        unlabeled_layout = [name for name in names if name not in targets]
        with prefix_errors(files.paths["test"]):
            table = align_column_names(table, names, [unlabeled_layout, names])
    if files.test.target:
        table = table.rename(columns={files.test.target: targets[0]})
    return replace(files, test=replace(files.test, table=table))


def match_sample_id(files: DatasetFiles, roles: ColumnRoles) -> tuple[ColumnRoles, str | None]:
    """Return `roles`, whose `id` defaults to the sample submission's id column, and its name in the sample."""
    if files.sample is None or files.test is None:
        return roles, None
    test_names = [name for name in files.test.table.columns if name not in roles.targets]
    sample_id = find_sample_id_column(files.sample, [roles.id] if roles.id else test_names, roles.targets)
    if sample_id and roles.id is None:
        roles = replace(roles, id=match_names([sample_id], test_names).get(sample_id))
    return roles, sample_id
