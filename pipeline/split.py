"""python pipeline/split.py DATASET

data/DATASET/source/ -> train, valid, test and summary.json beside it
"""

import sys

import checkout  # noqa: F401
from stopwell.core.process import run_as_command
from stopwell.stages.launch import launch_stage

if __name__ == "__main__":
    with run_as_command():
        launch_stage("split", sys.argv[1])
