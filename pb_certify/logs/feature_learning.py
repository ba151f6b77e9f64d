"""A policy over features: a small tree that sorts rows into groups, and each group's action probabilities."""

import dataclasses
import math
from typing import Any

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from pb_certify.logs.gaps import group_of_rows, never_given
from pb_certify.logs.importance import effective_size
from pb_certify.logs.learning import STEP_SIZES, Learned, pair_sums, tilted
from pb_certify.logs.log import Log
from pb_certify.logs.models import Design, estimate_behavior, fit_outcomes, folds_of, in_chunks, thinned
from pb_certify.policies.groups import Criterion, Group
from pb_certify.tables.cells import category_of

LEAVES = (2, 3, 4, 6, 8, 12, 16)


def action_scores(log: Log, rows: np.ndarray) -> np.ndarray:
    """(rows, actions): doubly robust guesses at each action's advantage, in units of the outcome's spread."""
    outcome, action = log.to_come(), log.columns["action"]
    scores = np.zeros((len(rows), len(log.labels["action"])))
    for fitted, wanted in folds_of(log):
        predict = fit_outcomes(log, fitted, outcome)
        for chunk in in_chunks(np.flatnonzero(np.isin(rows, wanted))):
            scores[chunk] = predict(rows[chunk])
    taken = np.arange(len(rows)), action[rows]
    scores[taken] += (outcome[rows] - scores[taken]) / np.maximum(log.columns["behavior_prob"][rows], 0.02)
    scores = (scores - scores.mean(1, keepdims=True)) / (outcome.std() or 1)
    for a, kind in never_given(log):  # a certificate counts such an action as the worst outcome, so steer clear
        key = log.features[kind.feature]
        scores[kind.holds(log.columns[key][rows], log.labels.get(key)), a] = -10
    return scores


def grow(matrix: np.ndarray, targets: np.ndarray, episode: np.ndarray) -> Any:
    """A tree with the number of leaves that predicts other episodes best, or None if one leaf does."""

    def fit(leaves: int, rows: np.ndarray) -> Any:
        tree = DecisionTreeRegressor(max_leaf_nodes=leaves, min_samples_leaf=max(20, len(rows) // 100), random_state=0)
        return tree.fit(matrix[rows], targets[rows])

    some, errors = thinned(np.arange(len(matrix)), 20_000), np.zeros(1 + len(LEAVES))
    for fold in range(5):
        fitted, held = some[episode[some] % 5 != fold], some[episode[some] % 5 == fold]
        if len(fitted) and len(held):
            # It grows best split first, so its first 2 k - 1 nodes are the tree of k leaves.
            tree = fit(LEAVES[-1], fitted)
            path = tree.decision_path(matrix[held]).toarray() * np.arange(tree.tree_.node_count)
            guesses = (tree.tree_.value[path[:, : 2 * leaves - 1].max(1), :, 0] for leaves in (1, *LEAVES))
            errors += [np.square(targets[held] - guess).sum() for guess in guesses]
    return fit(LEAVES[errors.argmin() - 1], np.arange(len(matrix))) if errors.argmin() else None


def either_precision(cut: float) -> float:
    """4.3 and np.float32(4.3) differ, and a cut at either must have both on its lower side."""
    with np.errstate(over="ignore"):
        spellings = float(np.float32(cut)), float(str(np.float32(cut)))
    return max(spellings) if cut in spellings and not cut.is_integer() else cut


def narrowed(group: Group, design: Design, tree: Any, node: int, left: bool) -> Group:
    """The conditions of one side of a split, with one for each feature."""
    key, rule = design.columns[tree.feature[node]]
    place = design.log.features.index(key)
    old = next((condition for condition in group if condition.feature == place), Criterion(place))
    if isinstance(rule, int):
        category = category_of(design.log.labels[key][rule])
        new = (
            dataclasses.replace(old, other_than=[*old.other_than, category])
            if left
            else Criterion(place, only=category)
        )
    else:
        cut = either_precision(float(rule[int(tree.threshold[node])])) if tree.threshold[node] < len(rule) else math.inf
        low, high = (old.low, min(old.high, cut)) if left else (max(old.low, cut), old.high)
        new = Criterion(place, low, high, old.missing and left == bool(tree.missing_go_to_left[node]))
    return [*(condition for condition in group if condition.feature != place), new]


def leaves_of(
    tree: Any, design: Design, choice: np.ndarray | None, node: int = 0, group: Group | None = None
) -> list[Group]:
    """Each leaf's conditions. A branch whose nodes all have the same `choice` is one leaf."""
    group, children = group or [], (tree.children_left[node], tree.children_right[node])
    if children[0] < 0:
        return [group]
    sides = [
        leaves_of(tree, design, choice, child, narrowed(group, design, tree, node, left))
        for child, left in zip(children, (True, False), strict=True)
    ]
    alike = choice is not None and len(sides[0]) == len(sides[1]) == 1 and choice[children[0]] == choice[children[1]]
    return [group] if alike else sides[0] + sides[1]


def cautious_table(log: Log, advantage: np.ndarray) -> tuple[np.ndarray, float]:
    """Each group's usual actions, tilted as far as keeps half of the overlap that they have untilted."""
    counts = pair_sums(log)
    usual, fallback = counts / np.maximum(counts.sum(1, keepdims=True), 1), counts.sum(0) / counts.sum()
    advantage = advantage - (usual * advantage).sum(1, keepdims=True)

    def overlap(step_size: float) -> float:
        table = tilted(usual, advantage, step_size, fallback)
        return effective_size(log.weights(table[log.columns["state"], log.columns["action"]]))

    enough = overlap(0) / 2
    chosen = max((size for size in STEP_SIZES if overlap(size) >= enough), default=0.0)
    return tilted(usual, advantage, chosen, fallback)[:-1], chosen


def learn_groups(log: Log, taught: np.ndarray, with_values: bool) -> tuple[Learned, list[Group]]:
    """With one decision, each group gets its best action. With several, such a policy would soon leave every logged
    episode behind, so the groups also follow the logging policy, and its probabilities are only tilted."""
    learning = log.subset(taught)
    if "behavior_prob" not in learning.columns:
        learning.columns["behavior_prob"] = estimate_behavior(learning)
    action, one_step = learning.columns["action"], learning.one_step
    rows = np.sort(thinned(np.arange(len(action)), 200_000))
    design, scores = Design(learning, rows, log.features), action_scores(learning, rows)
    taken = np.eye(scores.shape[1])[action[rows]]
    targets = scores if one_step else np.hstack([scores / (scores.std() or 1), 3 * taken])
    fitted = grow(design.encode(rows), targets, np.arange(len(taught)).repeat(learning.lengths)[rows])
    groups: list[Group] = [[]]
    if fitted is not None:
        groups = leaves_of(fitted.tree_, design, fitted.tree_.value[:, :, 0].argmax(1) if one_step else None)

    learning.columns["state"] = group_of_rows(groups, learning)
    learning.labels = learning.labels | {"state": [*range(len(groups))]}
    member = np.eye(len(groups))[learning.columns["state"][rows]]
    advantage = member.T @ scores / (member.sum(0)[:, None] + 1)
    if one_step:
        best = np.where(pair_sums(learning) > 0, advantage, -np.inf).argmax(1)
        table, step_size = np.eye(scores.shape[1])[best], None
    else:
        table, step_size = cautious_table(learning, advantage)
    to_come = np.full(len(log.columns["step"]), np.nan)
    if with_values:
        among = np.flatnonzero(np.isin(np.arange(len(log.lengths)), taught).repeat(log.lengths))
        predict = fit_outcomes(log, among, log.to_come(), np.ones(len(to_come)))
        to_come = np.concatenate([predict(chunk)[:, 0] for chunk in in_chunks(np.arange(len(to_come)))])
    return Learned(table, group_of_rows(groups, log), step_size, to_come), groups
