"""python pipeline/fetch.py DATASET

The dataset's source -> data/DATASET/source/
"""

import sys

import checkout  # noqa: F401
from stopwell.core.process import run_as_command
from stopwell.stages.launch import launch_stage

if __name__ == "__main__":
    with run_as_command():
        launch_stage("fetch", sys.argv[1])
