"""A run's charts, as files for MLflow."""

import tempfile
from pathlib import Path

from stopwell.core.files import read_arrays, write_text
from stopwell.evaluation.scoring import Evaluator
from stopwell.records.run import Record
from stopwell.records.study_paths import StudyPaths
from stopwell.reporting import charts, curves
from stopwell.tracking.runs import TrackedRun


def attach_figures(run: TrackedRun, record: Record, paths: StudyPaths) -> None:
    """Log the curves of `record` and the charts of its validation predictions as artifacts of `run`."""
    dataset = record.settings["dataset"]
    predictions_file = paths.find_predictions_file(record.experiment)
    figures = curves.draw_record_curves(record, "loss")
    # A teammate may have pulled only the models.
    if all(file.exists() for file in (*paths.get_train_valid_files(dataset), predictions_file)):
        rows = Evaluator.load(dataset, paths, out_of_fold=True, inputs=False).valid
        arrays, _ = read_arrays(predictions_file)
        labels = rows.labels[-len(arrays["valid"]) :]
        figures |= curves.draw_record_curves(record, rows.schema.metric_name)
        figures |= charts.draw_prediction_charts(rows.task, arrays["valid"], arrays["valid_decided"], labels)
    with tempfile.TemporaryDirectory() as directory:
        for name, figure in figures.items():
            write_text(Path(directory, f"{name.replace(' ', '_')}.svg"), str(figure))
        run.log_artifacts(sorted(Path(directory).iterdir()), "figures")
