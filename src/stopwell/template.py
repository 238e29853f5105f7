"""python -m stopwell.template STUDY_DIRECTORY...

Writes each study's dvc.yaml.
"""

import sys
from pathlib import Path

from stopwell.stages.template import write_pipeline

if __name__ == "__main__":
    for directory in sys.argv[1:]:
        write_pipeline(Path(directory))
