"""Keep the scores and tags of a run's logged model, which MLflow's Models tab shows, equal to the run's."""

from mlflow import MlflowException
from mlflow.entities import LoggedModel, Metric

from stopwell.tracking.leaderboard_view import CURRENT, LEADERBOARD_TAGS
from stopwell.tracking.runs import TrackedRun, to_milliseconds
from stopwell.tracking.tags import MODEL_TAG, SOURCE_TAG

SCORE_PREFIXES = ("valid_", "test_", "ensemble_", "train_seconds")


def find_model(run: TrackedRun) -> LoggedModel | None:
    """Return the logged model of `run`, unless it has none or the user has deleted it."""
    if MODEL_TAG not in run.tags:
        return None
    try:
        return run.client.get_logged_model(run.tags[MODEL_TAG].rpartition("/")[2])
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None


def get_scores(run: TrackedRun) -> dict[str, float]:
    return {key: value for key, value in run.metrics.items() if key.startswith(SCORE_PREFIXES)}


def copy_scores_to_model(run: TrackedRun) -> None:
    """Give the model of `run` its scores. Call it once they are final: the Models tab shows a metric's first value."""
    model = find_model(run)
    if model is None:
        return
    logged_scores = {(metric.key, metric.value) for metric in model.metrics or ()}
    metrics = [
        Metric(key, value, to_milliseconds(None), run.metric_steps[key], model.model_id)
        for key, value in get_scores(run).items()
        if (key, value) not in logged_scores
    ]
    if metrics:
        run.client.log_batch(run.id, metrics)


def copy_leaderboard_tags_to_model(run: TrackedRun, model: LoggedModel) -> None:
    """The Models tab has no columns for tags, so a superseded model is also marked under "Logged from"."""
    source = run.tags.get(SOURCE_TAG, "")
    tags = {key: run.tags[key] for key in LEADERBOARD_TAGS if key in run.tags}
    tags[SOURCE_TAG] = source if tags[CURRENT] == "true" else f"superseded: {source}"
    for key in model.tags.keys() & LEADERBOARD_TAGS - tags.keys():
        run.client.delete_logged_model_tag(model.model_id, key)
    if tags.items() - model.tags.items():
        run.client.set_logged_model_tags(model.model_id, tags)
