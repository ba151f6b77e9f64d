"""A log's rows by group, and the kinds of row that never got an action."""

import math

import numpy as np

from pb_certify.logs.log import FEATURE, Log
from pb_certify.policies.groups import Criterion, Group, conditions_in_words, group_of
from pb_certify.tables.cells import category_of


def group_of_rows(groups: list[Group], log: Log) -> np.ndarray:
    return group_of(groups, [log.columns[key] for key in log.features], [log.labels.get(key) for key in log.features])


def never_given(log: Log) -> list[tuple[int, Criterion]]:
    """Actions, and kinds of row that never got them: a category, a gap or an end of a range too large for chance."""
    action, found = log.columns["action"], []
    for a, share in enumerate(np.bincount(action) / len(action)):
        given = action == a
        for place, key in enumerate(log.features if 0 < share < 1 else ()):
            values, labels = log.columns[key], log.labels.get(key)
            if labels:
                kinds = [Criterion(place, only=category_of(labels[i])) for i in np.setdiff1d(values, values[given])]
            else:
                known = values[given & np.isfinite(values)]
                lowest, highest = known.min(initial=math.inf), float(known.max(initial=-math.inf))
                below = float(values[values < lowest].max(initial=-math.inf))
                kinds = [Criterion(place, high=below, missing=False), Criterion(place, low=highest, missing=False)]
                kinds += [Criterion(place, low=math.inf)] if len(known) == given.sum() else []
            found += [(a, kind) for kind in kinds if kind.holds(values, labels).sum() * math.log1p(-share) < -12]
    return found


def gaps_in_words(log: Log) -> list[str]:
    names = [key.removeprefix(FEATURE) for key in log.features]
    categories = [log.labels.get(key) for key in log.features]
    return [
        f"the action {log.labels['action'][a]!r} was never taken where {conditions_in_words([kind], names, categories)}"
        ", so the log says nothing about it there"
        for a, kind in never_given(log)[:10]
    ]
