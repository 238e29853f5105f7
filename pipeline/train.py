"""python pipeline/train.py EXPERIMENT

The train and valid splits -> models/EXPERIMENT/, and a run in MLflow
"""

import sys

import checkout  # noqa: F401
from stopwell.core.process import run_as_command
from stopwell.stages.launch import launch_stage

if __name__ == "__main__":
    with run_as_command():
        launch_stage("train", sys.argv[1])
