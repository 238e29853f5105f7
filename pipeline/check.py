"""python pipeline/check.py

params.yaml -> plans/
"""

import checkout  # noqa: F401
from stopwell.core.process import command
from stopwell.stages.launch import run_stage

if __name__ == "__main__":
    with command():
        run_stage("check")
