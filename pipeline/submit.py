"""python pipeline/submit.py EXPERIMENT

predictions/ -> submissions/EXPERIMENT.csv
"""

import sys

import checkout  # noqa: F401
from stopwell.process import command

with command():
    from stopwell.stages import submit

    submit.run(sys.argv[1])
