"""The saved policy over features: groups, each with plain conditions and action probabilities. No model is kept."""

import math
from typing import Any

import numpy as np

from pb_certify.policies import Label
from pb_certify.policies.groups import Categories, Criterion, Group, group_of
from pb_certify.policies.stochastic import StochasticPolicy
from pb_certify.tables.cells import category_of


class FeaturePolicy(StochasticPolicy):
    """Takes the features as one sequence, in the order and the units of the log, with None or NaN for a missing one."""

    def __init__(
        self, features: list[str], categories: list[Categories], groups: list[Group], actions: list[Label], table: Any
    ) -> None:
        super().__init__([*range(len(groups))], actions, table)
        self.features, self.categories, self.groups = features, categories, groups

    def chances(self, state: Any) -> np.ndarray:
        values, columns = np.ravel(np.asarray(state, object)), []
        if len(values) != len(self.features):
            raise ValueError(
                f"the policy takes {len(self.features)} features ({', '.join(self.features)}), not {len(values)}"
            )
        for name, value, categories in zip(self.features, values, self.categories, strict=True):
            known = [category_of(text) for text in categories or ()]
            if categories is None:
                columns.append(np.array([float(value) if category_of(value) else math.nan]))
            elif category_of(value) in known:
                columns.append(np.array([known.index(category_of(value))]))
            else:
                raise KeyError(f"the policy does not know {value!r} as a value of {name!r}")
        return self.probabilities[group_of(self.groups, columns, self.categories)[0]]

    def example(self, group: Group) -> list[Any]:
        """Features that meet a group's conditions."""
        values: list[Any] = [None] * len(self.features)
        for c in group:
            if (categories := self.categories[c.feature]) is not None:
                values[c.feature] = categories[c.holds(np.arange(len(categories)), categories).argmax()]
            elif c.low < c.high:
                values[c.feature] = c.high if math.isfinite(c.high) else math.nextafter(c.low, math.inf)
        return values


def build_feature_policy(saved: dict[str, Any]) -> FeaturePolicy:
    """The policy in a policy.pt, if it still answers as it did when it was saved."""
    groups = [[Criterion(**condition) for condition in group] for group in saved["groups"]]
    table = saved["weights"]["probabilities"].numpy()
    if table.shape != (len(groups), len(saved["actions"])) or (table < 0).any() or not np.allclose(table.sum(1), 1):
        raise ValueError("its rows are not probabilities")
    policy = FeaturePolicy(saved["features"], saved["categories"], groups, saved["actions"], table)
    if not np.allclose([policy.chances(obs) for obs in saved["probes"]["observations"]], saved["probes"]["outputs"]):
        raise ValueError("its outputs differ from those saved with it")
    return policy
