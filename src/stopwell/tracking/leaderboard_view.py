"""The saved view that shows MLflow's table of runs as a leaderboard."""

import json
from collections.abc import Iterable

from stopwell.core.files import JsonObject
from stopwell.tracking.tags import NAME_TAG

RANK = "rank"
CURRENT = "current"
SUBMITTED = "submitted"
DIFFERS = "differs"
LEADERBOARD_TAGS = (CURRENT, SUBMITTED, DIFFERS)


def format_view(metrics: Iterable[str]) -> str:
    """Return the value of the experiment tag that holds the view, with a valid and a test column for `metrics`."""
    scores = [f"{split}_{metric}" for metric in metrics for split in ("valid", "test")]
    columns = [f"metrics.`{name}`" for name in (RANK, *scores, "best_epoch", "stopped_epoch")]
    columns += [f"tags.`{name}`" for name in LEADERBOARD_TAGS]
    state = {
        # MLflow nests child runs only when it sorts by time. Otherwise folds and trials would be ranked with the rest.
        "searchFilter": f"tags.`{NAME_TAG}` != ''",
        "orderByKey": columns[0],
        "orderByAsc": True,
        "selectedColumns": columns,
        "columnOrder": columns,
        "columnWidths": dict.fromkeys(columns[1:-3], 130) | {columns[0]: 90, columns[-1]: 400},
    }
    return json.dumps({"name": "Leaderboard", "createdAt": 0, "state": json.dumps(state)})


def parse_view(tag_value: str) -> JsonObject:
    """Return the state of the table in a saved view. Stopwell 0.2 stored it without the envelope."""
    view = json.loads(tag_value)
    return json.loads(view["state"]) if "state" in view else view
