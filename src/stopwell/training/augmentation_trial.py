"""Detect a default augmentation that removes the signal, as where position distinguishes the classes.

A short run without augmentation is compared with the finished one. It wins only if the augmentation is harmful.
"""

import math

import numpy as np

from stopwell.training.augmentation import Augment
from stopwell.training.members import Job, MemberResult, train_member
from stopwell.training.settings import Experiment
from stopwell.training.workers.base import Workers

TRIAL_STEP_FRACTION = 0.1
"""The length of the short run, as a fraction of the finished one."""
MIN_TRIAL_STEPS = 300
MIN_ERROR_RATE = 0.01
"""A run with a lower error rate has lost no signal, and needs no trial."""
MIN_STANDARD_ERRORS = 2


def remove_augmentation(experiment: Experiment) -> Experiment:
    return experiment.model_copy(update={"augment": Augment(), "test_augment": 0})


def is_augmentation_worse(experiment: Experiment, first_member: MemberResult, workers: Workers) -> bool:
    """Return whether a short run without augmentation has a significantly lower validation loss than `first_member`."""
    job = Job.list_members(experiment)[0]
    task, labels = workers.data.load_validation_labels(job.subset)
    if task.compute_metrics(first_member.scores, labels, None).get("accuracy", 0) > 1 - MIN_ERROR_RATE:
        return False
    assert first_member.member.outcome
    step_count = first_member.member.outcome.stopped_step or 0
    max_steps = min(step_count, max(MIN_TRIAL_STEPS, int(TRIAL_STEP_FRACTION * step_count)))
    stopping = experiment.stopping.model_copy(update={"max_steps": max_steps})
    trial = remove_augmentation(experiment).model_copy(update={"stopping": stopping, "callbacks": []})
    trial_result = workers.call(train_member, lambda: (trial, job, None), lambda event: False)
    gains = task.compute_row_losses(first_member.scores, labels) - task.compute_row_losses(trial_result.scores, labels)
    return bool(gains.mean() > MIN_STANDARD_ERRORS * np.std(gains) / math.sqrt(len(gains)))
