"""The one way in which a setting is inferred from data: list the candidates, and accept only a clear winner."""

from collections.abc import Iterable
from dataclasses import dataclass

from stopwell.core.errors import StopwellError

MAX_LISTED_CANDIDATES = 6


@dataclass(frozen=True)
class Candidate[T]:
    """A possible value of a setting."""

    value: T
    evidence: str
    """What in the data supports `value`. Error messages and the comments in params.yaml show it."""
    rank: tuple[float, ...] = ()
    """The strength of `evidence`, compared lexicographically. It must not depend on the order of the candidates."""


class AmbiguityError(StopwellError):
    """Several candidates have equally strong evidence."""


def choose_candidate[T](candidates: Iterable[Candidate[T]], subject: str, hint: str) -> Candidate[T] | None:
    """Return the candidate with the highest rank, or None if `candidates` is empty.

    Raises `AmbiguityError` if different values share the highest rank. Its message names `subject`, lists those values
    with their evidence, and ends with `hint`, which names the setting that chooses.
    """
    candidates = list(candidates)
    top_rank = max((candidate.rank for candidate in candidates), default=())
    by_value: dict[str, Candidate[T]] = {}
    for candidate in candidates:
        if candidate.rank == top_rank:
            by_value.setdefault(repr(candidate.value), candidate)
    tied = list(by_value.values())
    if len(tied) < 2:
        return tied[0] if tied else None
    options = [f"{candidate.value!r} ({candidate.evidence})" for candidate in tied[:MAX_LISTED_CANDIDATES]]
    if len(tied) > MAX_LISTED_CANDIDATES:
        options.append(f"{len(tied) - MAX_LISTED_CANDIDATES:,} more")
    raise AmbiguityError(f"{subject} could be {' or '.join(options)}. {hint}")
