"""A check's episodes as SVG paths, in a box of 1,000 by 100."""

import dataclasses
import itertools

import numpy as np

from pb_certify.certificate.requirement import Requirement
from pb_certify.signoff.checks import Check, shown_value, told_apart
from pb_certify.signoff.judging import FieldCheck

MOST_DOTS = 3_000  # of one kind in a plot; beyond that, those that would cover each other are drawn once
PERIODS = 24  # into which a whole record is cut


@dataclasses.dataclass
class Plot:
    limit: float  # the height of the dashed line
    paths: dict[str, str]  # by their class
    scale: list[str]  # the values at the top and at the bottom
    caption: str = ""
    axis: tuple[str, ...] = ()  # the first and the last time
    change: float | None = None  # where it began


def limit_of(need: Requirement) -> float:
    """What a single episode is held against."""
    return need.event[1] if need.kind == "rate" else need.threshold


def spread(values: np.ndarray, least: float, most: float) -> np.ndarray:
    """Linearly, from the place of the least value to that of the most."""
    halves = values / 2  # so that their range does not overflow
    shares = (halves - halves.min()) / np.ptp(halves) if np.ptp(halves) else np.full(len(values), 0.5)
    return least + (most - least) * shares


def dots_of(check: Check, across: np.ndarray, part: slice = slice(None)) -> Plot:
    values = np.append(check.raw[part], limit := limit_of(check.need))
    heights, against = spread(values, 88, 12), check.against()[part]
    places, paths = across + 1j * heights[:-1], {}
    for name, dots in ("others", places[~against]), ("against", places[against]):
        dots = dots if len(dots) <= MOST_DOTS else 4 * np.unique((dots / 4).round())
        paths[name] = "".join(f"M{dot.real:.4g} {dot.imag:.0f}h.01" for dot in dots)
    return Plot(round(heights[-1]), paths, [told_apart(x, [limit], 4) for x in (values.max(), values.min())])


def periods_of(check: FieldCheck, across: np.ndarray) -> Plot:
    """The average of each period, one of which starts at the change."""
    size = max(len(check.values) // PERIODS, 20)
    periods = [each for part in check.parts() if len(part) for each in np.array_split(part, len(part) // size or 1)]
    starts = np.cumsum([0, *map(len, periods[:-1])])
    edges, means = np.append(across[check.firsts[starts]], 990), np.array([each.mean() for each in periods])
    heights = spread(values := np.append(means, check.need.threshold), 88, 12)
    steps = (f"{a:.4g} {y:.1f}H{b:.4g}" for (a, b), y in zip(itertools.pairwise(edges), heights[:-1], strict=True))
    lowest, highest = (shown_value(check.need, float(x)) for x in (means.min(), means.max()))
    caption = f"The whole record: each period's {'rate' if check.need.kind == 'rate' else 'average'}"
    return Plot(
        round(heights[-1]),
        {"periods": f"M{'L'.join(steps)}"},
        [shown_value(check.need, float(x)) for x in (values.max(), values.min())],
        f"{caption}, from {lowest} to {highest}. Dashed: the requirement.",
    )


def plots_of(check: Check) -> list[Plot]:
    """The episodes from first to last. After an alarm, the whole record by periods, and the episodes close to it."""
    count = len(check.raw)
    if not count:
        return []
    if not isinstance(check, FieldCheck) or check.times is None:
        return [dots_of(check, np.linspace(10, 990, count))]
    times = check.times.astype(float)
    across, axis = spread(times, 10, 990), (check.moment(0), check.moment(-1))
    if not check.stretch:
        return [dataclasses.replace(dots_of(check, across), axis=axis)]
    start, peak = check.firsts[[check.stretch.start, check.stretch.peak]]
    whole = dataclasses.replace(periods_of(check, across), axis=axis, change=across[start])
    reach = max(peak - start, 20)
    first, end = max(start - 2 * reach, 0), min(peak + reach, count)
    across, axis = spread(times[first:end], 10, 990), (check.moment(first), check.moment(end - 1))
    near, caption = (
        dots_of(check, across, slice(first, end)),
        "Close to the change: each episode, with the bad ones red.",
    )
    return [whole, dataclasses.replace(near, caption=caption, axis=axis, change=across[start - first])]
