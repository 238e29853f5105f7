"""Write the model's predictions for the raw test rows as a Kaggle-style submission."""

from stopwell.evaluation.submission import write_submission
from stopwell.records.placeholders import write_placeholders
from stopwell.records.run import Record, is_skipped
from stopwell.records.study_paths import StudyPaths


def run(name: str, paths: StudyPaths) -> None:
    if is_skipped(paths.get_model_directory(name)):
        write_placeholders([paths.get_submission_file(name)])
        return
    record = Record.load(paths.get_model_directory(name))
    write_submission(name, record.dataset_name, paths.get_predictions_file(name), paths)
