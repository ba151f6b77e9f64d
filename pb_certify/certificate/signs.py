"""Signs, in the numbers alone, that a file's episodes are not independent draws in no particular order."""

import math

import numpy as np
import scipy.special


def centred_ranks(values: np.ndarray) -> np.ndarray:
    """With a mean of 0 and a length of 1, so that products are rank correlations. All 0 for a constant."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2 - len(values) / 2)[place]
    return ranks / (np.linalg.norm(ranks) or 1)


def is_sorted(values: np.ndarray) -> bool:
    rises, falls = (values[1:] > values[:-1]).any(), (values[1:] < values[:-1]).any()
    return bool(rises != falls)


def drift(values: np.ndarray) -> float:
    """Spearman's correlation with the order, in standard deviations of what chance gives."""
    return float(centred_ranks(values) @ centred_ranks(np.arange(len(values))) * math.sqrt(len(values) - 1))


def follows_order(values: np.ndarray) -> bool:
    """Whether the values were sorted, wholly or within groups, or drift."""
    ranks = centred_ranks(values)
    neighbours = ranks[1:] @ ranks[:-1] * math.sqrt(len(values))
    return is_sorted(values) or max(abs(drift(values)), neighbours) > 4


def repeats_beyond_chance(contents: np.ndarray) -> bool:
    """Whether episodes with these contents seem to have been copied. Each test errs in under one file in 1,000."""
    counts = np.unique(contents, return_counts=True)[1]
    once, twice, thrice = (int((counts == k).sum()) for k in (1, 2, 3))
    for copies in 2, 3, 5:
        # However likely a content is, its count is a multiple at most half of the time.
        multiples = int((counts % copies == 0).sum())
        if multiples and scipy.special.bdtrc(multiples - 1, len(counts), 0.5) < 2e-4:
            return True
        if len(contents) % copies == 0 and np.array_equal(contents, np.roll(contents, len(contents) // copies)):
            alike = np.square(counts / len(contents)).sum()  # the chance that two episodes match
            if alike ** (len(contents) / 2) < 1e-6:
                return True
    # Chance keeps twice^2 below 1.5 once thrice (Cauchy-Schwarz), which a few pasted rows among unique ones do not.
    limit = scipy.special.gammaincinv
    return bool(twice and limit(twice, 1e-3) ** 2 > 1.5 * limit(once + 1, 0.999) * limit(thrice + 1, 0.999))


REPEATS = (
    "episodes repeat more often than chance explains; if some were copied, the bounds are too high: keep each once"
)
