"""Read a dataset's files, and download them if they are missing."""

from stopwell.core.errors import StopwellError, rewrite_setting_names
from stopwell.core.files import read_json, write_bytes
from stopwell.core.yaml_locations import locate_setting_errors
from stopwell.data.loader import load_dataset
from stopwell.data.settings import Dataset, ReadOptions, list_file_settings, replace_file_settings
from stopwell.data.side_tables import get_side_table_file
from stopwell.records.sample_submission import SourceDetails
from stopwell.records.study_paths import StudyPaths


def run(name: str, paths: StudyPaths) -> None:
    settings = read_json(paths.get_plan_file("fetch", name))["dataset"]
    resolved_files = {key: str(paths.directory / path) for key, path in list_file_settings(settings).items()}
    with (
        locate_setting_errors(paths.params_file, "datasets", name),
        rewrite_setting_names({key: f"read.{key}" for key in ReadOptions.model_fields}),
    ):
        try:
            loaded = load_dataset(Dataset.model_validate(replace_file_settings(settings, resolved_files)))
        except StopwellError as error:
            error.args = (paths.shorten_paths(str(error)),)
            raise
    for split, rows in loaded.parts.items():
        rows.save(paths.get_source_file(name, split))
    for index, side_table in enumerate(loaded.side_tables):
        write_bytes(get_side_table_file(paths.get_source_file(name, "train").parent, index), side_table.serialize())
    notes = [paths.shorten_paths(note) for note in loaded.notes]
    SourceDetails(notes=notes, sample=loaded.sample).write(paths.get_source_details_file(name))
    for note in notes:
        print(f"{name}: {note}")
