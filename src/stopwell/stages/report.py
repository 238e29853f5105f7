"""Choose what to submit, write the study's reports, bring MLflow up to date, and print the next commands."""

import math

from stopwell.core import layout, user_code
from stopwell.core.files import read_json, write_text
from stopwell.records.events import ReconcileEvent, SyncEvent
from stopwell.records.run import is_skipped
from stopwell.records.study_paths import RELATIVE_PATHS, StudyPaths
from stopwell.reporting.report_writer import write_html_report
from stopwell.reporting.submission_file import publish_submission
from stopwell.study.clock import get_start_time
from stopwell.study.revisions import Revision
from stopwell.tracking.client import Tracker

FINISHING_SECONDS = 1.0
"""The time between the end of the explanations and the exit of DVC."""


def run(paths: StudyPaths) -> None:
    user_code.make_importable(paths.custom_directory)
    plan = read_json(paths.get_plan_file("report", "study"))
    names = [name for name in plan["experiments"] + plan["blends"] if not is_skipped(paths.find_model_directory(name))]
    deadline = get_start_time() + plan.get("time_limit", math.inf) - FINISHING_SECONDS
    with Tracker(paths, len(names)) as tracker:
        for name in names:
            tracker.send(SyncEvent(experiment=name, parts=["evaluation", "submission"]))
        tracker.send(ReconcileEvent())
        revision = Revision.from_directory(paths.directory)
        study_path = paths.path_in_project
        prefix = "" if study_path == "." else f"{study_path}/"
        submissions = f"{prefix}{RELATIVE_PATHS.get_submission_file('<experiment>')}"
        if len(revision.rankings) == 1:
            submitted_name = revision.get_submitted_name()
            publish_submission(submitted_name, paths)
            submissions = f"{prefix}{layout.BEST_SUBMISSION} is {submitted_name}'s; all are in {submissions}"
        else:
            paths.best_submission_file.unlink(missing_ok=True)
        markdown = write_html_report(
            revision, stale_experiments={}, paths=paths, deadline=deadline
        )  # DVC has just run all that was stale.
        write_text(paths.markdown_report_file, markdown)
    print(f"\n{markdown}")
    print(f"Report:                {prefix}{layout.HTML_REPORT}")
    print("Runs, curves, models:  stopwell ui")
    print("Gain or noise:         stopwell diff")
    print(f"Submissions:           {submissions}\n")
