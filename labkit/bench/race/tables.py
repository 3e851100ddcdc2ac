"""A race as Markdown tables, padded so that they read as well in a terminal."""

from collections import defaultdict

from .course import title_of
from .results import OURS, Heat, Race

_NO_TIME = "no time"


def summary(race: Race) -> str:
    """labkit's µs at every point, with its speed-up over the best peer. Losses are in bold."""
    columns = [race.heats_in(format) for format in race.formats]
    rows = [
        [*label, *(_ours(heats[shape]) if shape in heats else "" for heats in columns)]
        for shape, label in zip(race.shapes, _labels(race.shapes), strict=True)
    ]
    for name, mean in {"Speed-up": race.mean_speedup, "Time over the floor": race.mean_over_floor}.items():
        ratios = [mean(format) for format in race.formats]
        if any(ratios):
            rows.append([f"{name}, geometric mean", "", *(f"{ratio:.2f}" if ratio else "" for ratio in ratios)])
    return _markdown(["Layer", "Tokens", *race.formats], rows)


def report(race: Race) -> str:
    """Every contender's time in each format, the summary, and why any time is missing."""
    parts = [f"{race.card}, {race.routing}. GPU time in µs from router logits to the output, with a cold L2."]
    parts += [f"{format}\n\n{_details(race.heats_in(format))}" for format in race.formats]
    if any(OURS in heat.results for heat in race.heats):
        parts.append(f"labkit, with its speed-up over the best peer\n\n{summary(race)}")
    return "\n\n".join([*parts, "\n".join(_notes(race))]).strip()


def progress(heat: Heat) -> str:
    times = ", ".join(f"{name} {_cell(heat, name)}" for name in [*heat.results, *heat.failures])
    return f"{heat.model}, {heat.format}, T = {heat.tokens}: floor {heat.floor_us:,.1f}, {times}"


def _details(heats: dict[tuple[str, int], Heat]) -> str:
    names = list(dict.fromkeys(name for heat in heats.values() for name in [*heat.results, *heat.failures]))
    rows = [
        [*label, f"{heat.floor_us:,.1f}", *(_cell(heat, name) for name in names)]
        for heat, label in zip(heats.values(), _labels(list(heats)), strict=True)
    ]
    return _markdown(["Layer", "Tokens", "floor", *names], rows)


def _notes(race: Race) -> list[str]:
    notes = []
    if not all(result.captured for heat in race.heats for result in heat.results.values()):
        notes.append("† It cannot be captured in a CUDA graph, so the host's time is included.")
    places = defaultdict(list)
    for heat in race.heats:
        for name, reason in heat.failures.items():
            places[name, heat.model, heat.format, reason].append(str(heat.tokens))
    for (name, model, format, reason), counts in places.items():
        notes.append(f"No time for {name} on {model}, {format}, T = {', '.join(counts)}: {reason}")
    return notes + [f"Not installed: {name} ({reason})" for name, reason in race.absent.items()]


def _labels(shapes: list[tuple[str, int]]) -> list[list[str]]:
    """A model is named on its first row only."""
    above = ["", *(model for model, _ in shapes)]
    return [
        ["" if model == above[row] else title_of(model), f"{tokens:,}"] for row, (model, tokens) in enumerate(shapes)
    ]


def _cell(heat: Heat, name: str, decimals: int = 1) -> str:
    result = heat.results.get(name)
    return f"{result.us:,.{decimals}f}{'' if result.captured else '†'}" if result else _NO_TIME


def _ours(heat: Heat) -> str:
    time = _cell(heat, OURS, decimals=0)
    if heat.speedup is None:
        return time
    return f"{time} ({heat.speedup:.2f})" if heat.speedup >= 1 else f"{time} (**{heat.speedup:.2f}**)"


def _markdown(header: list[str], rows: list[list[str]]) -> str:
    first, *rest = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    rule = ["-" * first, *(":".rjust(width, "-") for width in rest)]
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], rest)] for row in (header, rule, *rows))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
