"""The MLflow tags that Stopwell reads back. Nothing depends on a name, which the user may edit."""

# On experiments and registered models
PROJECT_TAG = "stopwell.project"
REMOTE_TAG = "stopwell.remote"
LOCAL_TAG = "stopwell.local"
"""Marks what a project created in its own `mlflow.db`, where it needs no project id."""

# On experiments
DATASET_TAG = "stopwell.dataset"
SCRIPTS_TAG = "stopwell.scripts"
VIEW_TAG = "mlflow.sharedViewState.leaderboard"

# On model versions
PAIRING_TAG = "stopwell.pairing"
"""The artifact path of the validation evidence with which the version was promoted."""

# On runs
KEY_TAG = "stopwell.key"
NAME_TAG = "stopwell.name"
"""The name in params.yaml or in `track`. Child runs have none."""
RECORD_TAG = "stopwell.record"
"""The fingerprint of the finished record. It is written last."""
PARTS_TAG = "stopwell.parts"
"""A blend's fingerprint of each of its parts, as JSON."""
MEMBER_TAG = "stopwell.member"
TRIAL_TAG = "stopwell.trial"
HOST_TAG = "stopwell.host"
PROCESS_TAG = "stopwell.process"
CAUSE_TAG = "stopwell.cause"
WRITTEN_TAG = "stopwell.written"
"""Hashes of the description and the artifacts as Stopwell last wrote them, as JSON."""
MODEL_TAG = "model_uri"
STUDY_TAG = "study"
DESCRIPTION_TAG = "mlflow.note.content"
PARENT_TAG = "mlflow.parentRunId"
SOURCE_TAG = "mlflow.source.name"
COMMIT_TAG = "mlflow.source.git.commit"
