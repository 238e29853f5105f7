"""This study's own callbacks. To use one, add to an experiment in params.yaml:

callbacks:
  - use: callbacks:StopAtAccuracy
    args: {accuracy: 0.95}
"""

from stopwell.training.callbacks import Callback, RunState


class StopAtAccuracy(Callback):
    def __init__(self, accuracy: float) -> None:
        self.accuracy = accuracy

    def on_epoch_end(self, state: RunState) -> None:
        if state.valid_accuracy > self.accuracy:
            state.stop(f"validation accuracy passed {self.accuracy:g}")
