"""Models of a log's outcomes and actions: from scikit-learn for features, and plain counts for states."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pb_certify.logs.log import Log

MOST_ROWS = 100_000  # that one model is fitted on
LARGE = 20_000  # rows, beyond which tuning and more folds gain nothing for their time
CHUNK = 50_000  # rows that are encoded at a time
LEAST_CHANCE = 0.01  # of an estimated probability, so that no single row decides an estimate
Predict = Callable[[np.ndarray], np.ndarray]  # from row numbers to (rows, actions)


class Design:
    """Features as a matrix, by rules learned from `rows`. A number becomes its rank among at most 250 of the values
    there, so that no unit matters; each of a feature's 30 commonest categories becomes a column of 0 and 1."""

    def __init__(self, log: Log, rows: np.ndarray, keys: list[str]) -> None:
        self.log = log
        self.columns: list[tuple[str, Any]] = []  # a key, and its sorted values or one category's place
        for key in keys:
            values = log.columns[key][rows]
            if key in log.labels:
                counts = np.bincount(values)
                self.columns += [(key, int(i)) for i in np.argsort(-counts, stable=True)[:30] if counts[i]]
            elif len(values := values[np.isfinite(values)]) >= min(10, len(rows) / 2):  # so that every fold has some
                self.columns.append((key, np.unique(np.quantile(values, np.linspace(0, 1, 250), method="lower"))))

    def encode(self, rows: np.ndarray) -> np.ndarray:
        matrix = np.zeros((len(rows), len(self.columns) or 1), np.float32)
        for place, (key, rule) in enumerate(self.columns):
            values = self.log.columns[key][rows]
            is_category = isinstance(rule, int)
            matrix[:, place] = (
                values == rule if is_category else np.where(np.isnan(values), np.nan, rule.searchsorted(values))
            )
        return matrix


def thinned(rows: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    return rows if len(rows) <= most else np.random.default_rng(0).choice(rows, most, replace=False)


def in_chunks(rows: np.ndarray) -> list[np.ndarray]:
    return [rows[first : first + CHUNK] for first in range(0, len(rows), CHUNK)]


def folds_of(log: Log) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows to fit on and the rows to predict, which never share an episode or a group."""
    count = 2 if log.features and len(log.columns["step"]) > LARGE else 5
    units = log.units()
    fold = (np.random.default_rng(0).permutation(units.max() + 1) % count)[units].repeat(log.lengths)
    for number in range(count):
        yield np.flatnonzero(fold != number), np.flatnonzero(fold == number)


def design_with_step(log: Log, rows: np.ndarray) -> Design:
    return Design(log, rows, log.features + ([] if log.one_step else ["step"]))


def additive_terms(matrix: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """What a linear model gets: each column standardised, its gaps and, where it has many values, a spline basis."""
    from sklearn.preprocessing import SplineTransformer

    given = np.ma.masked_invalid(matrix)
    centre, scale, gaps = given.mean(0).filled(0), given.std(0).filled(0), np.isnan(matrix).any(0)
    curved = [i for i, column in enumerate(given.T) if len(np.unique(column.compressed())) > 4]
    splines = SplineTransformer(n_knots=4, degree=2).fit(given.filled(centre)[:, curved]) if curved else None

    def terms(rows: np.ndarray) -> np.ndarray:
        filled = np.where(np.isnan(rows), centre, rows)
        curves = [splines.transform(filled[:, curved])] if splines else []
        return np.hstack([(filled - centre) / np.where(scale > 0, scale, 1), np.isnan(rows[:, gaps]), *curves])

    return terms


def fit_outcomes(log: Log, rows: np.ndarray, outcome: np.ndarray, weights: np.ndarray | None = None) -> Predict:
    """The mean `outcome` after each action. With `weights`, one column: its weighted mean over the actions."""
    size = len(log.labels["action"]) if weights is None else 1
    action = log.columns["action"] if weights is None else np.zeros(len(outcome), np.int32)
    weights = np.ones(len(outcome)) if weights is None else weights
    if len(rows := rows[weights[rows] > 0]) < 5:
        return lambda wanted: np.zeros((len(wanted), size))
    mean = np.average(outcome[rows], weights=weights[rows])
    if not log.features:  # each mean leans on the wider one by one imaginary visit
        state, states = log.columns["state"], len(log.labels["state"])
        pairs = state[rows].astype(np.int64) * size + action[rows]
        counts, sums = (
            np.bincount(pairs, weights[rows] * x, states * size).reshape(-1, size) for x in (1, outcome[rows])
        )
        table = (sums + ((sums.sum(1) + mean) / (counts.sum(1) + 1))[:, None]) / (counts + 1)
        return lambda wanted: table[state[wanted]]

    from sklearn import ensemble, linear_model

    design, scale = design_with_step(log, rows := thinned(rows)), outcome[rows].std() or 1.0

    def with_action(features: np.ndarray, taken: Any) -> np.ndarray:
        return np.hstack([features, np.broadcast_to(np.eye(size, dtype=np.float32)[taken], (len(features), size))])

    matrix, target = design.encode(rows), (outcome[rows] - mean) / scale
    terms, trees = additive_terms(matrix), None
    expanded = with_action(terms(matrix), action[rows])
    smooth = linear_model.Ridge(100) if len(rows) > LARGE / 2 else linear_model.RidgeCV(np.logspace(-1, 5, 7))
    smooth.fit(expanded, target, weights[rows])
    if len(rows) >= 200:  # trees find what is left: jumps, and effects that differ between patients
        trees = ensemble.HistGradientBoostingRegressor(max_leaf_nodes=8, early_stopping=True, random_state=0)
        trees.fit(with_action(matrix, action[rows]), target - smooth.predict(expanded), weights[rows])

    def predict(wanted: np.ndarray) -> np.ndarray:
        features = design.encode(wanted)
        values = (terms(features) @ smooth.coef_[:-size] + smooth.intercept_)[:, None] + smooth.coef_[-size:]
        if trees is not None:
            values += np.array([trees.predict(with_action(features, a)) for a in range(size)]).T
        return mean + scale * values

    return predict


def estimate_behavior(log: Log) -> np.ndarray:
    """For each step, the logging policy's probability of its action, from models that never saw its episode."""
    action = log.columns["action"]
    if not log.features:  # counting the step itself makes 1 / probability nearly unbiased
        state, found = log.columns["state"], np.ones(len(action))
        pair = np.unique(state.astype(np.int64) * (action.max() + 1) + action, return_inverse=True)[1]
        for fitted, wanted in folds_of(log):
            pairs, visits = (np.bincount(x[fitted], minlength=x.max() + 1)[x[wanted]] + 1 for x in (pair, state))
            found[wanted] = pairs / visits
        return found

    from sklearn import ensemble, exceptions, linear_model

    guesses = np.zeros((2, len(action)))
    for fitted, wanted in folds_of(log):
        design = design_with_step(log, fitted := thinned(fitted))
        matrix, seen = design.encode(fitted), np.unique(action[fitted])
        if len(seen) == 1:
            guesses[:, wanted] = action[wanted] == seen[0]
            continue
        trees = ensemble.HistGradientBoostingClassifier(
            max_iter=60, max_leaf_nodes=6, l2_regularization=1, early_stopping=False, random_state=0
        )
        linear = linear_model.LogisticRegression(tol=1e-3 if len(fitted) > LARGE / 2 else 1e-4)
        models: Any = (linear, additive_terms(matrix)), (trees, np.asarray)
        for guess, (model, terms) in zip(guesses, models, strict=True):
            with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
                model.fit(terms(matrix), action[fitted])
            for chunk in in_chunks(wanted):
                chances = model.predict_proba(terms(design.encode(chunk)))
                guess[chunk] = (chances * (action[chunk, None] == seen)).sum(1)
    blends = (np.maximum((1 - share) * guesses[0] + share * guesses[1], LEAST_CHANCE) for share in np.linspace(0, 1, 5))
    return np.minimum(max(blends, key=lambda blend: np.log(blend).sum()), 1)
