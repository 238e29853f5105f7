"""A refit is as long as the training behind the weights that early stopping selected."""

import pytest

from helpers import LoopHarness
from stopwell.records.run import Member
from stopwell.stopping.monitor import Outcome
from stopwell.training.members import Job, make_loop


def make_member(best_epoch, best_step, shipped_steps):
    outcome = Outcome("plateau", best_epoch, best_step, best_epoch, best_step, 1.0, "", shipped_steps=shipped_steps)
    return Member(seed=0, outcome=outcome)


@pytest.mark.parametrize(
    ("members", "expected_epochs"),
    [
        ([make_member(192, 192, 72)], 72),
        ([make_member(19.2, 1920, 720)], 7.2),
        ([make_member(2.22, 20, 20)], 2.22),
        ([make_member(192, 192, 72), make_member(100, 100, 100)], 86),
    ],
    ids=["rounds", "epochs", "no rollback", "folds"],
)
def test_refit_length_excludes_the_steps_that_a_rollback_discarded(members, expected_epochs):
    assert Job.create_refit(len(members), members).epochs == expected_epochs


def test_boosting_refit_has_as_many_trees_as_the_rolled_back_model():
    harness = LoopHarness("lightgbm", model="boosting", refit=True)
    outcome = harness.fit().outcome
    assert outcome.shipped_steps < outcome.best_step
    assert f"the refit trains for {outcome.shipped_steps} rounds. Validation scores" in outcome.explanation

    job = Job.create_refit(1, [Member(seed=0, outcome=outcome)])
    refit = make_loop(harness.experiment, harness.data, epochs=job.epochs)
    list(refit.run())
    assert refit.outcome.stopped_step == outcome.shipped_steps
    assert refit.outcome.tree_count == outcome.tree_count
