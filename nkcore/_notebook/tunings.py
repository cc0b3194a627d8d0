"""A tuning as a ranked chart, with the rejected choices under it."""

from nkcore._notebook.markup import BLUE, GREEN, RED, bar, card, note, swatch, table, tag
from nkcore._tools.timing import format_seconds
from nkcore._tuning.result import SHOWN, TuningResult, ranked, rejections, spelled_value, title_of

_BAR = 240


def draw(result: TuningResult) -> str:
    timed, names = ranked(result), list(result.best)
    best, longest = timed[0][1], timed[:SHOWN][-1][1]
    rows = [
        [
            *map(spelled_value, choice.values()),
            bar([(format_seconds(seconds), seconds, BLUE if rank else GREEN)], longest, _BAR),
            tag("span" if rank else "b", format_seconds(seconds)),
            note(f"{seconds / best:.2f}x"),
        ]
        for rank, (choice, seconds) in enumerate(timed[:SHOWN])
    ]
    numbers = *range(len(names)), len(names) + 1, len(names) + 2
    body = [table(rows, [*names, "", "time", ""], numbers)]
    if rest := timed[SHOWN:]:
        body.append(
            note(f"And {len(rest):,} slower, up to {rest[-1][1] / best:.2f}x; see .trials.")
        )
    reasons = rejections(result.trials)
    for choices, reason in reasons[:SHOWN]:
        body.append(tag("div", swatch(RED, f"rejected {choices}")))
        body.append(tag("div", reason, style="opacity:.75;white-space:pre-wrap;margin-left:1em"))
    if more := reasons[SHOWN:]:
        body.append(note(f"And {len(more):,} more reasons; see .trials."))
    return card("Tuning", title_of(result), *body, colour=GREEN)
