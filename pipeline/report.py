"""python pipeline/report.py

results/ -> report.html, report.md and, with one dataset, submission.csv
"""

import checkout  # noqa: F401
from stopwell.core.process import run_as_command
from stopwell.stages.launch import launch_stage

if __name__ == "__main__":
    with run_as_command():
        launch_stage("report")
