"""report.md, which is also what the terminal shows: each leaderboard with its answer, warnings and notes."""

import re

from stopwell.core.text import escape_markdown, replace_control_characters
from stopwell.reporting.forecasts import describe_naive_gain
from stopwell.reporting.sections import Section
from stopwell.reporting.summaries import describe_shipped_model, describe_target_scores

CODE_SPAN_PATTERN = r"(?:dvc|stopwell) [a-z]+|submit|folds|valid|time_limit"
"""What a report's own sentences put between backticks."""


def _escape_sentence(sentence: str) -> str:
    """Return `sentence` with any Markdown in user text escaped, and the code spans of `CODE_SPAN_PATTERN` intact."""
    return re.sub(rf"\\`({CODE_SPAN_PATTERN})\\`", r"`\1`", escape_markdown(replace_control_characters(sentence)))


def _format_list(sentences: list[str]) -> str:
    return "\n".join(f"- {_escape_sentence(sentence)}" for sentence in sentences if sentence)


def _format_section(section: Section) -> str:
    leaderboard = section.leaderboard
    target_scores = [describe_target_scores(run, leaderboard.ranking.out_of_fold) for run in section.runs.values()]
    paragraphs = [
        leaderboard.format_table(),
        _escape_sentence(f"{leaderboard.describe_choice()} {leaderboard.describe_lead()}"),
        _escape_sentence(describe_naive_gain(leaderboard)),
        _escape_sentence(describe_shipped_model(section.chosen)),
        _format_list([*target_scores, *leaderboard.describe_verdicts(), *leaderboard.list_footnotes()]),
    ]
    if section.warnings:
        paragraphs += ["Needs attention:", _format_list(section.warnings)]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def render_markdown(sections: list[Section]) -> str:
    return "\n".join(map(_format_section, sections))
