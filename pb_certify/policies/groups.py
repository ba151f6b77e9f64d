"""Groups of a log's rows, as conditions on their features that a person can read."""

import dataclasses
import math
from typing import Any

import numpy as np

from pb_certify.logs.features import FEATURE, category_of
from pb_certify.logs.log import Log

Categories = list[Any] | None  # a feature's, as they are spelled; None for numbers


@dataclasses.dataclass
class Criterion:
    """A number above `low` and at most `high`, or else `missing`; a category `only` one, or `other_than` some."""

    feature: int
    low: float = -math.inf
    high: float = math.inf
    missing: bool = True
    only: str | None = None
    other_than: list[str] = dataclasses.field(default_factory=list)

    def holds(self, values: np.ndarray, categories: Categories) -> np.ndarray:
        """For numbers, or for places among `categories`."""
        if categories is None:
            return np.where(np.isnan(values), self.missing, (self.low < values) & (values <= self.high))
        plain = map(category_of, categories)
        return np.array([self.only in (None, name) and name not in self.other_than for name in plain])[values]

    def in_words(self, name: str, categories: Categories, may_be_missing: bool) -> str:
        if categories is not None:
            spelled = {category_of(text): text or "missing" for text in categories}
            if self.only is not None:
                return f"{name} is {spelled[self.only]}"
            rest = [
                text for plain, text in spelled.items() if plain not in self.other_than and (plain or may_be_missing)
            ]
            if len(rest) <= len(self.other_than):
                return f"{name} is {' or '.join(rest)}"
            return f"{name} is not {' or '.join(spelled[plain] for plain in self.other_than)}"
        if self.low >= self.high:
            return f"{name} is missing"
        limits = [f"{word} {x:.15g}" for word, x in (("above", self.low), ("at most", self.high)) if math.isfinite(x)]
        text = f"{name} is {' and '.join(limits) or 'recorded'}"
        return f"{text} (or missing)" if self.missing and may_be_missing else text


Group = list[Criterion]


def conditions_in_words(group: Group, names: list[str], categories: list[Categories], gaps: Any = None) -> str:
    """`gaps` has the features that are ever missing, if that is known."""
    words = (c.in_words(names[c.feature], categories[c.feature], gaps is None or c.feature in gaps) for c in group)
    return ", and ".join(words) or "everyone"


def group_of(groups: list[Group], columns: list[np.ndarray], categories: list[Categories]) -> np.ndarray:
    inside = np.ones((len(groups), len(columns[0])), bool)
    for row, group in zip(inside, groups, strict=True):
        for condition in group:
            row &= condition.holds(columns[condition.feature], categories[condition.feature])
    if (inside.sum(0) != 1).any():
        raise ValueError("its groups overlap, or leave someone out")
    return inside.argmax(0)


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
