"""The base class of every task."""

from dataclasses import dataclass

from stopwell.tasks.interfaces.labels import LabelReader
from stopwell.tasks.interfaces.presentation import ResultPresenter
from stopwell.tasks.interfaces.submission import SubmissionFormatter
from stopwell.tasks.interfaces.training import TrainingObjective


@dataclass(frozen=True)
class Task(LabelReader, TrainingObjective, SubmissionFormatter, ResultPresenter):
    """A kind of target, which implements one interface for each group of callers.

    | Interface | Callers |
    |---|---|
    | `LabelReader` | the loader and the splitter |
    | `TrainingObjective` | features, backends and the training loop |
    | `PredictionScorer` | evaluation, blends and inference; training and presentation build on it |
    | `SubmissionFormatter` | submissions and files of predictions |
    | `ResultPresenter` | reports and explanations |

    A row passes through four forms. A backend's *outputs* become *scores*: logits, or numbers in the target's units,
    with a row per example. Those give a *decision*, which is what the model submits, in the same form as a *label*.
    """
