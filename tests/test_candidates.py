"""The mechanism behind every inference, and the metrics whose direction needs none."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stopwell.core.candidates import AmbiguityError, Candidate, choose_candidate
from stopwell.metrics.registry import get_known_direction, infer_direction
from stopwell.tasks import TASK_METRICS


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2)), max_size=5))
def test_only_a_sole_value_of_the_highest_rank_is_chosen(entries):
    candidates = [Candidate(value, f"rank {rank}", (rank,)) for value, rank in entries]
    leaders = {value for value, rank in entries if rank == max(rank for _, rank in entries)}
    if len(leaders) > 1:
        with pytest.raises(AmbiguityError, match=r"^the key could be .* Set `key`\.$") as caught:
            choose_candidate(candidates, "the key", "Set `key`.")
        assert {value for value in "abc" if f"'{value}' (rank" in str(caught.value)} == leaders
    else:
        chosen = choose_candidate(candidates, "the key", "Set `key`.")
        assert ({chosen.value} if chosen else set()) == leaders


@pytest.mark.parametrize("metric", TASK_METRICS)
def test_every_metric_of_a_task_has_a_known_direction(metric):
    assert get_known_direction(f"valid_{metric}") == infer_direction(metric)


def test_one_word_of_a_longer_name_does_not_fix_a_direction():
    assert get_known_direction("valid_loss_avoided") is None
