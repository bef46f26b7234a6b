"""Recognizing rows that are overlapping windows of a series.

Two searches complement each other. The first compares a few neighbouring rows, and needs little data. The second
compares a random sample of rows with one another, so it also finds windows that are shuffled or differ in length.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Hashes: TypeAlias = NDArray[np.uint64]
# Gives some rows of each numeric input: as one array, or as a list if they differ in shape.
ReadRows: TypeAlias = Callable[[NDArray[np.int64]], dict[str, Array | list[Array]]]

RUNS, RUN_LENGTH = 4, 9  # the neighbouring rows that are compared
FEWEST_PAIRS = 8
MOST_COLUMNS = 4096
MOST_VALUES = 1 << 19  # of one input, in the random sample
FEWEST_MATCHES = 20
_BASE = 0x9E3779B97F4A7C15  # of the polynomial hashes. It is odd, so it has an inverse modulo 2**64.


def input_with_windows(rows: int, read: ReadRows) -> str | None:
    """The name of an input whose rows are overlapping windows, if there is one."""
    if rows <= FEWEST_PAIRS:
        return None
    length = min(RUN_LENGTH, rows)
    runs = np.linspace(0, rows - length, min(RUNS, rows // length)).astype(np.int64)[:, None] + np.arange(length)
    row_sizes = []
    for name, values in read(runs.ravel()).items():
        if not isinstance(values, list) and _neighbours_overlap(values.reshape(*runs.shape, *values.shape[1:])):
            return name
        row_sizes.append(max(row.size for row in values))
    if not row_sizes:
        return None
    # If each row overlaps one other, a sample of 8 * sqrt(rows) holds about 64 overlapping pairs.
    count = min(rows, 8 * math.isqrt(rows), MOST_VALUES // max(row_sizes))
    if count <= FEWEST_MATCHES:
        return None
    for name, values in read(np.random.default_rng(0).choice(rows, count, replace=False)).items():
        if _sample_overlaps(_padded(values) if isinstance(values, list) else values, rows):
            return name
    return None


def _neighbours_overlap(runs: Array) -> bool:
    """`runs` has the shape (runs, consecutive rows, ...)."""
    earlier, later = (part.reshape(-1, *runs.shape[2:]) for part in (runs[:, :-1], runs[:, 1:]))
    return _has_lagged_ranks(earlier, later) or any(_slides_along(earlier, later, a) for a in range(1, later.ndim))


def _has_lagged_ranks(earlier: Array, later: Array) -> bool:
    """Whether a quarter of the columns repeat another column of the row before. Ranks show that at any scale."""
    if earlier[0].size > MOST_COLUMNS:
        return False
    earlier, later = (part.reshape(len(part), -1) for part in (earlier, later))
    before, after = (np.argsort(part, axis=0, kind="stable").T for part in (earlier, later))
    distinct = (np.diff(np.sort(later, axis=0), axis=0) > 0).sum(axis=0)
    is_telling = (distinct >= FEWEST_PAIRS) & (before != after).any(axis=1)  # a trend keeps its ranks anyway
    known = {ranks.tobytes() for ranks in before}
    return 4 * sum(ranks.tobytes() in known for ranks in after[is_telling]) >= len(after) > 0


def _slides_along(earlier: Array, later: Array, axis: int) -> bool:
    first, second = (np.moveaxis(part, axis, 1).reshape(len(part), part.shape[axis], -1) for part in (earlier, later))
    return _slides(first, second) or _slides(first[:, ::-1], second[:, ::-1])  # lags may be newest first


def _slides(earlier: Array, later: Array) -> bool:
    """Whether each `later` window, of shape (time, features), begins in the first three quarters of the one before."""
    length = earlier.shape[1]
    # Neighbours that begin alike, as images with a blank border do, are no evidence.
    is_telling = (earlier[:, 0] != later[:, 0]).any(axis=1)
    if length < 2 or is_telling.sum() < FEWEST_PAIRS:
        return False
    begins_there = (earlier[is_telling, 1 : max(2, 3 * length // 4 + 1)] == later[is_telling, :1]).all(axis=2)
    for stride in np.flatnonzero(begins_there.mean(axis=0) >= 0.5) + 1:
        overlaps = (earlier[:, stride:] == later[:, :-stride]).all(axis=(1, 2))
        # With many different values, a match is no accident. The other pairs then lie where one series ends.
        is_varied = len(np.unique(later[:, 0], axis=0)) > len(later) // 2
        least = 0.5 if is_varied else 0.95
        if overlaps.mean() >= least and overlaps[is_telling].mean() >= least:
            return True
    return False


def _sample_overlaps(sample: Array, rows: int) -> bool:
    """Whether a random sample of the `rows` shows windows along any of its axes.

    Rows also match by chance, above all where they have few different values. But if the rows are independent, the end
    of one equals the start of another no more often than two starts or two ends equal each other. So those matches
    measure chance, whatever the distribution of the values is.
    """
    if len(sample) <= FEWEST_MATCHES:
        return False
    pairs = len(sample) ** 2 / rows  # the matches to expect if each row overlaps one other
    values = _scrambled((sample.astype(np.float64) + 0.0).view(np.uint64))  # adding 0 turns -0.0 into 0.0
    if values.ndim == 2 and _has_lagged_columns(values, max(FEWEST_MATCHES, pairs / 2)):
        return True
    for axis in (axis for axis in range(1, values.ndim) if values.shape[axis] > 2):
        steps = np.moveaxis(values, axis, 1).reshape(len(values), values.shape[axis], -1)
        if _ends_match_starts(_scrambled(steps @ _powers(_BASE, steps.shape[2])), max(FEWEST_MATCHES, pairs / 4)):
            return True
    return False


def _has_lagged_columns(values: Hashes, least: float) -> bool:
    """Whether, for a quarter of the columns, three adjacent values recur one column further on in another row."""
    count, width = values.shape
    if width < 4:
        return False
    triples = (values[:, :-2] * np.uint64(_BASE) + values[:, 1:-1]) * np.uint64(_BASE) + values[:, 2:]
    columns = np.arange(0, width - 3, 1 + width // 32)
    keys = np.concatenate([triples[:, columns], triples[:, columns + 1]]) + _powers(_BASE, len(columns))
    (first, column), (second, _) = (np.divmod(places, len(columns)) for places in _equal_pairs(keys.ravel()))
    is_chance = (first < count) == (second < count)
    is_match = ~is_chance & (second - first != count)
    matches, chance = (np.bincount(column[chosen], minlength=len(columns)) for chosen in (is_match, is_chance))
    return bool((matches >= least + 4 * chance).mean() >= 0.25)


def _ends_match_starts(steps: Hashes, least: float) -> bool:
    """Whether many rows start with the last quarter or more of another. `steps` has a hash for each time step."""
    count, width = steps.shape
    start, stop = _padding_of(steps), width - _padding_of(steps[:, ::-1])
    lengths = stop - start
    sums = np.zeros((count, width + 1), np.uint64)
    np.cumsum(steps * _powers(_BASE, width), axis=1, out=sums[:, 1:])
    inverses = _powers(pow(_BASE, -1, 1 << 64), width + 1)

    def head(row: Array, size: Array) -> Array:
        return np.asarray((sums[row, start[row] + size] - sums[row, start[row]]) * inverses[start[row]])

    def tail(row: Array, size: Array) -> Array:
        return np.asarray((sums[row, stop[row]] - sums[row, stop[row] - size]) * inverses[stop[row] - size])

    # Without their padding, consecutive windows of a series of mostly zeros are often equal. One of them is enough.
    distinct = np.unique(head(np.arange(count), np.maximum(lengths, 0)), return_index=True)[1]
    lengths[np.setdiff1d(np.flatnonzero((start > 0) & (steps[:, 0] == steps[:, -1])), distinct)] = 0
    all_sizes = np.arange(width)
    rows, sizes = np.nonzero((all_sizes >= np.maximum(2, lengths[:, None] // 4)) & (all_sizes < lengths[:, None]))
    first, second = _equal_pairs(np.concatenate([head(rows, sizes), tail(rows, sizes)]))
    are_heads, are_tails = second < len(rows), first >= len(rows)
    one, other, size = rows[first % len(rows)], rows[second % len(rows)], sizes[first % len(rows)]

    # Windows that start or end at the same time agree as far as the shorter one goes, which is not chance.
    shorter = np.minimum(lengths[one], lengths[other])
    is_chance = are_heads & (head(one, shorter) != head(other, shorter))
    is_chance |= are_tails & (tail(one, shorter) != tail(other, shorter))
    # A row that is a rotation of another brings no new values, as the next window would.
    is_rotation = tail(one, lengths[one] - size) == head(other, np.maximum(lengths[other] - size, 0))
    is_match = ~are_heads & ~are_tails & (one != other) & ~is_rotation
    longest = np.zeros(count, np.int64)
    np.maximum.at(longest, one[is_match], size[is_match])
    # Short overlaps are the likeliest to be chance, so each minimum size of overlap is tried.
    matches, chance = (
        np.bincount(each, minlength=width)[::-1].cumsum() for each in (longest[longest > 0], size[is_chance])
    )
    return bool((matches >= least + 4 * chance).any())


def _padding_of(steps: Hashes) -> Array:
    """How many steps at the start of each row equal the most common first step, such as a blank border."""
    firsts, counts = np.unique(steps[:, 0], return_counts=True)
    return np.asarray(np.logical_and.accumulate(steps == firsts[counts.argmax()], axis=1).sum(axis=1))


def _equal_pairs(keys: Hashes) -> tuple[Array, Array]:
    """The first and second position of each key that occurs exactly twice. Commoner keys are no evidence."""
    bits = np.uint64(len(keys).bit_length())
    # Each key carries its position in its lowest bits, because sort is several times faster than argsort.
    packed = np.sort(keys >> bits << bits | np.arange(len(keys), dtype=np.uint64))
    repeats = np.concatenate([[False], (packed[1:] ^ packed[:-1]) >> bits == 0, [False]])
    pairs = np.flatnonzero(repeats[1:-1] & ~repeats[:-2] & ~repeats[2:])
    mask = (np.uint64(1) << bits) - np.uint64(1)
    return (packed[pairs] & mask).astype(np.int64), (packed[pairs + 1] & mask).astype(np.int64)


def _padded(rows: Sequence[Array]) -> Array:
    """The rows as one array, padded with NaN. The longest tenth is left out, so that an outlier costs no memory."""
    limit = np.quantile([row.size for row in rows], 0.9, method="higher")
    kept = [row for row in rows if row.size <= limit]
    shape = np.max([row.shape for row in kept], axis=0)
    padded = np.full((min(len(kept), 2 * MOST_VALUES // max(1, shape.prod())), *shape), np.nan)
    for target, row in zip(padded, kept, strict=False):
        target[tuple(map(slice, row.shape))] = row
    return padded


def _scrambled(bits: Hashes) -> Hashes:
    """A hash of each value, in which every bit depends on all bits of the value."""
    for shift in (32, 29):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(_BASE) + np.uint64(1)
    return bits


def _powers(base: int, count: int) -> Hashes:
    """`base` to the powers 0 to `count` - 1, modulo 2**64."""
    factors = np.full(count, base, np.uint64)
    factors[:1] = 1
    return np.cumprod(factors)
