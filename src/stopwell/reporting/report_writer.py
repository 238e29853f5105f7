"""Write a directory's reports, for the last stage of a study and for `stopwell report`."""

import math
import os
from dataclasses import replace

from stopwell.core import git, layout, user_code
from stopwell.core.errors import StopwellError
from stopwell.core.files import write_text
from stopwell.records.study_paths import StudyPaths
from stopwell.reporting.html_report import TITLE_SUFFIX, render_html
from stopwell.reporting.markdown_report import render_markdown
from stopwell.reporting.sections import build_sections
from stopwell.study.discovery import is_study
from stopwell.study.revisions import Revision
from stopwell.study.staleness import find_stale_experiments, find_stale_scripts


def write_html_report(
    revision: Revision, stale_experiments: dict[str, str], paths: StudyPaths, deadline: float = math.inf
) -> str:
    """Write report.html for `revision`, which was read from `paths`, and return the Markdown of the same report.

    Explanations that are unfinished at the Unix time `deadline` are left out.
    """
    sections = build_sections(
        revision, stale_experiments | find_stale_scripts(paths.directory, revision.scripts), paths
    )
    sections = [replace(section, explanation_deadline=deadline) for section in sections]
    write_text(paths.html_report_file, render_html(sections))
    return render_markdown(sections)


def find_stale_results(revision: Revision, paths: StudyPaths) -> dict[str, str]:
    if not (is_study(paths.directory) and paths.lock_file.exists()):
        return {}
    try:
        return find_stale_experiments(paths, paths.workspace_root)
    except StopwellError as error:  # The results cannot follow from params that are not valid.
        reason = paths.shorten_paths(str(error)).rstrip(".")
        return {name: reason for name, result in revision.results.items() if not result.script}


def write_report(paths: StudyPaths) -> str:
    """Write the reports of the study at `paths`, or else of its project's scripts, and return what to print."""
    if not is_study(paths.directory):
        paths = StudyPaths(paths.workspace_root)
    revision = Revision.from_directory(paths.directory)
    if not (revision.rankings or revision.script_rankings):
        raise StopwellError("there are no results here. Run `dvc repro` in a study, or a script with `stopwell.track`.")
    html_file = paths.html_report_file
    if html_file.exists() and f"{TITLE_SUFFIX}</title>".encode() not in html_file.read_bytes():
        raise StopwellError(f"{html_file.absolute()} is not Stopwell's. Move it away first.")
    user_code.make_importable(paths.custom_directory)
    markdown = write_html_report(revision, find_stale_results(revision, paths), paths)
    if revision.rankings:  # Outside a study, a report.md is the user's.
        write_text(paths.markdown_report_file, markdown)
    git.exclude_paths(paths.directory.resolve(), [layout.HTML_REPORT.name])
    return f"{markdown}\nReport: {os.path.relpath(html_file)}"
