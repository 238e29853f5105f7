"""The fixed names of a study's and a project's files. `records.study_paths.StudyPaths` joins them to a directory."""

from pathlib import Path

STAGES = ("check", "fetch", "split", "train", "evaluate", "submit", "blend", "report")
PARAMS = Path("params.yaml")
PIPELINE = Path("dvc.yaml")
LOCK = Path("dvc.lock")
ENCODERS = Path("encoders.lock")
CODE_LOCK = Path("code.lock")
CUSTOM = Path("custom")
RAW = Path("raw")
REQUIREMENTS = Path("requirements.txt")
CONSTRAINTS = Path("constraints.txt")
PLANS = Path("plans")
REPORT = Path("report.md")
HTML_REPORT = Path("report.html")
BEST_SUBMISSION = Path("submission.csv")
PROJECT_ID = Path(".stopwell-id")
"""The file with the id of a project that logs to a shared MLflow store, in the project's root."""
GITIGNORE_PATTERNS = ["mlflow.db*", "mlruns/", ".stopwell/"]
"""The local files in a project's root, which git must ignore."""


def is_project(root: Path) -> bool:
    return any((root / name).exists() for name in (".dvc", ".git", ".stopwell"))
