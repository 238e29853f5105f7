"""A bar for each member of a run, which shows the training behind the weights that ship and what was discarded."""

from stopwell.reporting.history import TrainingHistory, get_rollback_span, get_shipped_epoch, has_unscored_weights
from stopwell.reporting.svg import BLUE, GREEN, MUTED, YELLOW, Plot

ROW_HEIGHT = 20
BAR_WIDTH = 8
MAX_MEMBERS = 30


def draw_timeline(history: TrainingHistory) -> Plot:
    outcomes = {member.label: member.outcome for member in history.members[:MAX_MEMBERS] if member.outcome}
    plot = Plot(
        "How long each member trained" if history.has_refit else "Which weights ship",
        history.unit.name,
        (0, max((outcome.stopped_epoch for outcome in outcomes.values()), default=1)),
        (0.5 - len(outcomes), 0.5),
        y_ticks={-index: label for index, label in enumerate(outcomes)},
        body_height=ROW_HEIGHT * len(outcomes),
        min_x_step=all(outcome.stopped_epoch > 2 for outcome in outcomes.values()),
    )
    for index, outcome in enumerate(outcomes.values()):
        shipped_epoch = get_shipped_epoch(outcome)
        segments = [((shipped_epoch, outcome.stopped_epoch), MUTED)]
        if outcome.cooldown and outcome.cooldown.is_kept:
            start_epoch = outcome.cooldown.start_epoch
            rollback = get_rollback_span(outcome) or (start_epoch, start_epoch)
            segments += [((0, rollback[0]), BLUE), (rollback, MUTED), ((start_epoch, shipped_epoch), YELLOW)]
        else:
            segments.append(((0, shipped_epoch), BLUE))
        for span, color in segments:
            if span[1] > span[0]:
                plot.draw_line(span, [-index] * 2, color, stroke_width=BAR_WIDTH, opacity=0.35)
        plot.draw_marker("dot", outcome.best_epoch, -index, GREEN)
        if has_unscored_weights(outcome):
            plot.draw_marker("diamond", shipped_epoch, -index, GREEN)

    drawn = list(outcomes.values())
    has_unscored_member = any(map(has_unscored_weights, drawn))
    plot.add_legend("band", BLUE, "kept")
    if any(get_rollback_span(outcome) or get_shipped_epoch(outcome) < outcome.stopped_epoch for outcome in drawn):
        plot.add_legend("band", MUTED, "discarded")
    if any(outcome.cooldown and outcome.cooldown.is_kept for outcome in drawn):
        plot.add_legend("band", YELLOW, "cooldown on train + validation" if has_unscored_member else "cooldown")
    if history.has_refit:
        plot.add_legend("dot", GREEN, "scored, and sets the refit's length")
    elif has_unscored_member:
        plot.add_legend(
            "dot",
            GREEN,
            "scored" if all(map(has_unscored_weights, drawn)) else "scored, and ships if no diamond follows",
        )
        plot.add_legend("diamond", GREEN, "ships")
    else:
        plot.add_legend("dot", GREEN, "scored, and ships")
    if any(get_rollback_span(outcome) for outcome in drawn):
        plot.add_caption("A cooldown after a discarded part starts from the weights before that part.")
    if len(history.members) > MAX_MEMBERS:
        plot.add_caption(f"These are the first {MAX_MEMBERS} of {len(history.members)} members.")
    return plot
