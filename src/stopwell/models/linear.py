"""A linear model with an L2 penalty. Each step solves it for a weaker penalty, until validation stops improving."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from stopwell.core.settings import Positive
from stopwell.features.settings import NETWORK_TABLE_DEFAULTS, infer_text_settings
from stopwell.models.family import ExperimentSettings, Family, Sections, reads_history

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

EMBEDDINGS_L2 = 1.0
"""The initial penalty for pixels, and for an encoder's embeddings."""
MAX_REGULARIZATION_STEPS = 12
MAX_BINNED_VALUES = 40_000_000
"""The size of the piecewise-linear encoding of all rows, which the solver holds in memory at once."""


class Linear(Family):
    FRAMEWORKS: ClassVar[tuple[str, ...]] = ("sklearn",)
    TRAINING_KEYS: ClassVar[tuple[str, ...] | None] = ("class_weights",)
    STOPPING_DEFAULTS = {
        "patience": 1,
        "min_delta": 0.001,
        "relative": True,
        "check_every": 1,
        "max_steps": MAX_REGULARIZATION_STEPS,
    }
    FULL_BATCH = True
    CALIBRATES = True
    EPOCH_UNIT = "regularisation step"

    l2: Positive = 256.0
    """The penalty at the first step, relative to the sum of the rows' losses."""
    weakening: float = Field(default=4.0, gt=1, le=100)
    """The factor that each step divides the penalty by."""
    margin: bool = False
    """Whether to classify with a support vector machine instead of logistic regression."""

    def get_tuned_defaults(self, experiment: ExperimentSettings, train: Rows) -> Sections:
        getters = {"image": _get_embedding_defaults, "text": _get_text_defaults, "table": _get_table_defaults}
        return getters[train.schema.modality_name](experiment, train)


def _get_embedding_defaults(experiment: ExperimentSettings, train: Rows) -> Sections:
    return {"network": {"l2": EMBEDDINGS_L2}}


def _get_text_defaults(experiment: ExperimentSettings, train: Rows) -> Sections:
    if experiment.text.weighting == "none":
        return _get_embedding_defaults(experiment, train)
    uses_margin = train.task.loss_name == "cross_entropy"
    return {
        "text": {**infer_text_settings(train)},
        "network": {"margin": uses_margin, "l2": 8.0 if uses_margin else 4.0},
    }


def _get_table_defaults(experiment: ExperimentSettings, train: Rows) -> Sections:
    if reads_history(experiment, train):  # Bins of every lag would take most of a study's time.
        return {"table": {**NETWORK_TABLE_DEFAULTS, "integer_categories": False}}
    cell_count = len(train) * len(train.schema.columns)
    bin_count = min(16, len(train) // 100, MAX_BINNED_VALUES // cell_count)
    return {"table": {**NETWORK_TABLE_DEFAULTS, "bins": bin_count}, "text": {"min_texts": 2}}
