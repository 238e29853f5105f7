"""Makes a stage run the code beside it.

An editable install points at the workspace, but `dvc exp run --temp` and `--queue` run in a copy.
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))
