"""Divides products into forward passes, and lets the passes vote on each product."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from statistics import median_low

import numpy as np

from sidelight.errors import SidelightError
from sidelight.gemm.blocking import Panel, hull
from sidelight.gemm.decode.cache_hits import fewer, more
from sidelight.gemm.decode.products import Product
from sidelight.gemm.search.layer_ranges import ProductBounds

_ALIGNED_LIMIT = 400
"""Aligning takes quadratic time, so longer passes vote only if they have the usual length."""
_COMPARED_LIMIT = 24


def split_passes(
    products: list[Product], windows: list[tuple[int, int]], count: int | None
) -> list[list[Product]]:
    """The products of each forward pass: by the clock, by count, or else by repetition."""
    if windows and count is None:
        starts = [product.start for product in products]
        return [products[bisect_left(starts, a) : bisect_left(starts, b)] for a, b in windows]
    if count is not None and len(products) % count:
        raise SidelightError(f"{len(products)} products do not divide into {count} equal passes")
    length = len(products) // count if count else _period([p.signature for p in products])
    return [products[first : first + length] for first in range(0, len(products), length or 1)]


def _period(signatures: list[Hashable]) -> int:
    """The length of the shortest part that repeats to make the whole, if it has any variety."""
    total = len(signatures)
    if len(set(signatures)) > 1:
        for length in range(2, total // 2 + 1):
            if total % length == 0 and signatures[length:] == signatures[:-length]:
                return length
    return total


def gather_bounds(passes: list[list[Product]], *, blur_ns: int = 0) -> list[ProductBounds]:
    """One for each product. `blur_ns` is above 0 for an observer that misses and invents events."""
    bounds = []
    for sightings in _aligned([products for products in passes if products]):
        seen = [product for product, _ in sightings]
        product = _voted(seen)
        agreeing = [other for other in seen if other.signature == product.signature]
        # An interruption only ever lengthens a gap, but a missed event can shorten one.
        gap_ns = (median_low if blur_ns else min)([gap_ns for _, gap_ns in sightings])
        speed = round(product.library.kernel_macs_per_ns, 2)  # a file may hold 1e-320
        bounds.append(ProductBounds(product, agreeing, max(gap_ns, 0), speed, blur_ns))
    return bounds


def _aligned(passes: list[list[Product]]) -> list[list[tuple[Product, int]]]:
    """For each product of the most typical pass, its sightings in all, with the gap before each."""
    lengths = Counter(len(products) for products in passes)
    usual, votes = lengths.most_common(1)[0]
    typical = next(products for products in passes if len(products) == usual)
    if votes * 2 <= len(passes) and max(lengths) <= _ALIGNED_LIMIT:
        sample = passes[-_COMPARED_LIMIT:]
        typical = max(sample, key=lambda own: sum(_matched(own, other)[0] for other in sample))
    sightings: list[list[tuple[Product, int]]] = [[] for _ in typical]
    for products in passes:
        if len(products) == len(typical) and (votes * 2 > len(passes) or usual > _ALIGNED_LIMIT):
            pairs = [(at, at) for at in range(len(products))]
        elif max(len(products), len(typical)) <= _ALIGNED_LIMIT:
            pairs = _matched(typical, products)[1]
        else:
            continue
        for place, at in pairs:
            gap_ns = products[at].start - products[at - 1].end if at else 0
            sightings[place].append((products[at], gap_ns))
    # What few passes share is a false hit in the typical one.
    usual_count = median_low(map(len, sightings))
    return [seen for seen in sightings if len(seen) * 3 > usual_count]


def _matched(ours: list[Product], theirs: list[Product]) -> tuple[float, list[tuple[int, int]]]:
    return line_up(*([[sum(p.m), sum(p.n), sum(p.k)] for p in own] for own in (ours, theirs)))


def line_up(ours: list[list[int]], theirs: list[list[int]]) -> tuple[float, list[tuple[int, int]]]:
    """The best pairing in order of two lists of shapes, by how alike they are, and its score."""
    a, b = np.log(ours), np.log(theirs)
    alike = np.exp(-2 * np.abs(a[:, None] - b).sum(axis=2)) + 0.01
    best = np.zeros((len(a) + 1, len(b) + 1))
    for i, row in enumerate(alike):
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], best[i, :-1] + row))
    pairs, i, j = [], len(a), len(b)
    while i and j:
        if best[i, j] == best[i - 1, j - 1] + alike[i - 1, j - 1]:
            pairs.append((i := i - 1, j := j - 1))
        elif best[i, j] == best[i - 1, j]:
            i -= 1
        else:
            j -= 1
    # A product that no other pass shares counts against its own.
    return best[-1, -1] - 0.2 * len(a), pairs


def _voted(seen: list[Product]) -> Product:
    """The loops that most passes show. Where they disagree, ranges that hold most of them."""
    path = Counter(product.path for product in seen).most_common(1)[0][0]
    seen = [product for product in seen if product.path == path]
    signature, votes = Counter(product.signature for product in seen).most_common(1)[0]
    product = next(product for product in seen if product.signature == signature)
    blocking = product.library.blocking
    if votes == len(seen) and (product.certain or votes == 1):
        return product
    if len(seen) < 3 or not blocking or any(len(set(p.panels)) != 1 for p in seen):
        m, n, k = (hull([getattr(p, axis) for p in seen]) for axis in "mnk")
        widened = replace(product, m=m, n=n, k=k, certain=False)
        return product if votes * 2 > len(seen) > 2 else widened
    counts = np.sort([(*p.panels[0], len(p.panels)) for p in seen], axis=0).tolist()
    edge = len(seen) // 4
    fewest, most = ([Panel(i, o)] * depth for i, o, depth in (counts[edge], counts[-1 - edge]))
    if product.rough:
        fewest, most = [fewer(fewest[0])] * len(fewest), [more(most[0])] * len(most)
    m, n, k = blocking.ranges_between(fewest, most)
    return replace(product, m=m, n=n, k=k, certain=fewest == most == list(product.panels))
