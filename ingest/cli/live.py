"""`featurestore score --generate`: a response and its score, shown as they are written."""

from __future__ import annotations

from collections import deque

from rich.console import Console
from rich.live import Live
from rich.text import Text

from featurestore.cli.common import print_json
from ingest.monitoring import results
from ingest.monitoring.live import Event, Generation

_SHOWN = 200  # tokens on the screen while it is redrawn


def show(response: Generation, json: bool, color: bool, tokens: bool) -> None:
    if json:
        deque(response, maxlen=0)
        return print_json(response.to_dict())
    if color and response.threshold is not None:
        _redraw(response, response.threshold)
    else:
        print(f"{'score':>8}  flag  token")
        for event in response:
            print(f"{_score(event):>8}  {'FLAG' if event.flagged else '':4}  {event.token!r}", flush=True)
    scored = response.scored
    print(*results.passage_lines(scored.chains[0], scored.threshold if color else None), sep="\n")
    if tokens:
        print(results.token_table(scored.chains[0].reads))
    print(response.verdict())


def _score(event: Event) -> str:
    return "" if event.score is None else f"{event.score:.3f}"


def _redraw(response: Generation, threshold: float) -> None:
    """Each token is coloured by the chain's score at it, and a line below gives the latest."""
    shown: deque[Text] = deque(maxlen=_SHOWN)
    reach = 0.0
    with Live(console=Console(), transient=True, refresh_per_second=8) as screen:
        for event in response:
            distance = 0 if event.score is None else event.score - threshold
            reach = max(reach, abs(distance))
            shown.append(Text.from_ansi(results.painted(event.token, distance / (reach or 1))))
            status = f"\nscore {_score(event) or 'none yet'}, live threshold {threshold:.3f}"
            screen.update(Text.assemble(*shown, status, ("  FLAG" if event.flagged else "", "bold red")))
