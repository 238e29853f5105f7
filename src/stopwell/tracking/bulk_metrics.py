"""Write many points to MLflow at once."""

import math

from mlflow import MlflowClient
from mlflow.entities import Metric

MIN_BULK_POINTS = 1000
"""From this count on, one INSERT takes at most a quarter of `log_batch`'s CPU time. See benchmarks/metric_writes.py."""


def log_metrics(client: MlflowClient, run_id: str, metrics: list[Metric]) -> None:
    """Log `metrics`, none of which the run holds yet. Only a database that is opened directly allows the INSERT."""
    engine = getattr(client._tracking_client.store, "engine", None)
    if engine is None or len(metrics) < MIN_BULK_POINTS:
        client.log_batch(run_id, metrics)
        return
    from mlflow.store.tracking.dbmodels.models import SqlMetric

    # The client gets each key's last point, so that it validates the key and maintains the table of latest values.
    last_points = {metric.key: metric for metric in sorted(metrics, key=lambda metric: metric.step)}
    client_metrics = []
    rows = []
    for metric in metrics:
        if metric is last_points[metric.key] or not math.isfinite(metric.value):
            client_metrics.append(metric)
        else:
            rows.append({"key": metric.key, "value": metric.value, "timestamp": metric.timestamp, "step": metric.step})
    client.log_batch(run_id, client_metrics)
    if rows:
        with engine.begin() as connection:
            connection.execute(SqlMetric.__table__.insert().values(run_uuid=run_id), rows)
