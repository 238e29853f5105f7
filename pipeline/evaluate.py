"""python pipeline/evaluate.py EXPERIMENT

The model and the valid and test splits -> results/EXPERIMENT/ and predictions/
"""

import sys

import checkout  # noqa: F401
from stopwell.core.process import run_as_command
from stopwell.stages.launch import launch_stage

if __name__ == "__main__":
    with run_as_command():
        launch_stage("evaluate", sys.argv[1])
