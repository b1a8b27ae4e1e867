"""Runs each remaining candidate under the tracer, and ranks it by how its trace compares."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import least_squares

from sidelight.errors import SidelightError
from sidelight.gemm.decode.products import read_products
from sidelight.gemm.network import Architecture, Network, to_json
from sidelight.gemm.search.layer_ranges import ProductBounds
from sidelight.gemm.search.passes import gather_bounds, split_passes
from sidelight.gemm.trace import Library
from sidelight.gemm.tracing.child import run_child
from sidelight.gemm.tracing.tracer import trace_of
from sidelight.probes.process import thread_settings

Engine = Literal["torch", "numpy"]

# What two runs of one network differ by. Beyond it, each difference counts for less and less.
_KERNEL_NOISE, _UNPACKED_NOISE, _TAIL_NOISE, _GAP_NOISE = 0.02, 0.1, 0.02, 0.15
_CLOCK_DRIFTS = np.linspace(-0.3, 0.3, 121)
_MISMATCH = 100.0
_WEIGHT_LIMIT = 2**31
_ROUNDS, _LEAST_S = 3, 0.8


class Case(NamedTuple):
    candidates: Sequence[Architecture]
    observed: list[ProductBounds]


@dataclass(frozen=True)
class Verified:
    architecture: Architecture
    distance: float
    mismatches: int
    """Products whose routines differed from those observed."""
    rank: int
    twins: list[int]
    """Places in the ranking of candidates that run the same products with the same work between."""


def engine_for(observed: list[ProductBounds], python: str | None) -> Engine:
    """PyPI's torch runs MKL, so OpenBLAS is replayed with NumPy unless a Python is named."""
    return "torch" if python or observed[0].product.library.name == "MKL" else "numpy"


def verify(cases: Sequence[Case], engine: Engine, python: str | None) -> list[list[Verified]]:
    """A ranking for each case, best first. `numpy` replays only products, and compares no gaps."""
    classes = [_inseparable(case.candidates) for case in cases]
    runners = [
        Case([twins[0] for twins in groups], case.observed)
        for case, groups in zip(cases, classes, strict=True)
    ]
    runs = iter(_run(runners, engine, python))
    return [
        _ranked(groups, list(islice(runs, len(groups))), case.observed, engine)
        for case, groups in zip(cases, classes, strict=True)
    ]


def _inseparable(candidates: Sequence[Architecture]) -> list[list[Architecture]]:
    classes: dict[Hashable, list[Architecture]] = defaultdict(list)
    for candidate in candidates:
        classes[tuple(candidate.products()), tuple(_contexts(candidate))].append(candidate)
    return list(classes.values())


def _ranked(
    classes: list[list[Architecture]],
    runs: list[list[ProductBounds]],
    observed: list[ProductBounds],
    engine: Engine,
) -> list[Verified]:
    # Candidates mostly agree. Pooling what they share leaves only their differences to decide.
    pooled: dict[Hashable, list[ProductBounds]] = defaultdict(list)
    for (runner, *_), bounds in zip(classes, runs, strict=True):
        for shape, context, bound in zip(
            runner.products(), _contexts(runner), bounds, strict=False
        ):
            pooled[shape].append(bound)
            pooled[context].append(bound)
    measured = {key: _measure(bounds) for key, bounds in pooled.items()}

    scored = []
    for twins, bounds in zip(classes, runs, strict=True):
        mismatches = _mismatches(observed, bounds)
        distance = _MISMATCH * mismatches
        if len(bounds) == len(observed):
            distance += _kernel_distance(twins[0], observed, measured)
            if engine == "torch" and isinstance(twins[0], Network):
                distance += _gap_distance(twins[0], observed, measured)
        scored.append((round(distance, 6), mismatches, twins))
    scored.sort(key=lambda entry: entry[0])

    ranking: list[Verified] = []
    for distance, mismatches, twins in scored:
        rank = next((v.rank for v in ranking if v.distance == distance), len(ranking) + 1)
        places = range(len(ranking), len(ranking) + len(twins))
        ranking += [
            Verified(twin, distance, mismatches, rank, [p for p in places if p != place])
            for place, twin in zip(places, twins, strict=True)
        ]
    return ranking


def _run(cases: list[Case], engine: Engine, python: str | None) -> list[list[ProductBounds]]:
    library = cases[0].observed[0].product.library
    shapes = {shape for case in cases for runner in case.candidates for shape in runner.products()}
    if any(max(m * k, n * k, m * n) > _WEIGHT_LIMIT for m, n, k in shapes):
        raise SidelightError("a candidate has a matrix of over 2**31 values, too large to verify")
    described = [
        {
            "candidates": [to_json(runner) for runner in case.candidates],
            "products": [runner.products() for runner in case.candidates],
            "scaled": [bound.product.scaled for bound in case.observed],
        }
        for case in cases
    ]
    job = {"cases": described, "precision": library.precision, "passes": (_ROUNDS, _LEAST_S)}
    environment = thread_settings(max(bound.product.threads for bound in cases[0].observed))
    if library.core:
        environment["OPENBLAS_CORETYPE"] = library.core
    module = "candidate_runs" if engine == "torch" else "product_replay"
    answer, log = run_child(module, job, python=python, environment=environment)
    windows = [window for run in answer["passes"] for window in run]
    trace = trace_of(log, "the verification", windows)
    if not any(_same_build(library, other) for other in trace.libraries):
        raise SidelightError(
            f"the trace is from {library}, but candidates run on {trace.libraries[0]} here; "
            "name the traced Python with --python"
        )
    groups = iter(split_passes(read_products(trace).products, trace.passes, None))
    return [gather_bounds(list(islice(groups, len(run)))) for run in answer["passes"]]


def _same_build(a: Library, b: Library) -> bool:
    blocks = [
        blocking and (blocking.m_block, blocking.k_block) for blocking in (a.blocking, b.blocking)
    ]
    return (a.name, a.precision, blocks[0]) == (b.name, b.precision, blocks[1])


def _mismatches(observed: list[ProductBounds], bounds: list[ProductBounds]) -> int:
    differing = sum(
        a.product.certain and a.product.signature != b.product.signature
        for a, b in zip(observed, bounds, strict=False)
    )
    return differing + abs(len(observed) - len(bounds))


def _contexts(candidate: Architecture) -> list[Hashable]:
    """What decides each gap: its place, and the work in it."""
    return [(place, tuple(sorted(steps))) for place, steps in enumerate(candidate.between())]


def _measure(bounds: list[ProductBounds]) -> np.ndarray:
    """Kernel time, the two ratios of last to whole blocks (NaN if unseen), and the gap."""
    m_tails = [bound.m_tail[1] for bound in bounds if bound.m_tail]
    k_tails = [bound.k_tail[1] for bound in bounds if bound.k_tail]
    return np.array(
        [
            min(bound.kernel_ns for bound in bounds),
            *(np.median(seen) if seen else np.nan for seen in (m_tails, k_tails)),
            max(1, min(bound.gap_ns for bound in bounds)),
        ]
    )


def _loss(errors: np.ndarray) -> np.ndarray:
    return np.asarray(np.nansum(np.log1p(errors**2), axis=-1))


def _kernel_distance(
    candidate: Architecture, observed: list[ProductBounds], measured: dict[Hashable, np.ndarray]
) -> float:
    # Repeated blocks are pooled like the candidates' runs, or they would seem slower than those.
    alike: dict[Hashable, list[ProductBounds]] = defaultdict(list)
    for shape, bound in zip(candidate.products(), observed, strict=True):
        alike[shape].append(bound)
    fastest = {shape: _measure(bounds) for shape, bounds in alike.items()}
    repeated = not isinstance(candidate, Network)
    shapes = candidate.products()
    seen = np.array(
        [fastest[s] if repeated else _measure([c]) for s, c in zip(shapes, observed, strict=True)]
    )
    expected = np.array([measured[shape] for shape in shapes])
    noise = [_KERNEL_NOISE if c.product.path == "blocked" else _UNPACKED_NOISE for c in observed]
    weight = np.array([1 / len(alike[shape]) if repeated else 1.0 for shape in shapes])
    # The clock speed, or a neighbour's load, may differ between the two runs.
    slowdown = np.log(seen[:, 0] / expected[:, 0]) - _CLOCK_DRIFTS[:, None]
    kernels = np.log1p((slowdown / noise) ** 2) @ weight
    kernels += _loss(_CLOCK_DRIFTS[:, None] / _KERNEL_NOISE)
    return float(kernels.min() + _loss((seen[:, 1:3] - expected[:, 1:3]) / _TAIL_NOISE) @ weight)


def _gap_distance(
    candidate: Network, observed: list[ProductBounds], measured: dict[Hashable, np.ndarray]
) -> float:
    """The observed program may spend more on each call and each activation than the candidate."""
    if len(observed) < 2:
        return 0.0
    seen = np.array([max(1, bound.gap_ns) for bound in observed[1:]])
    expected = np.array([measured[context][3] for context in _contexts(candidate)[1:]])
    values = np.array([m * n for m, n, _ in candidate.products()[:-1]])

    def errors(extra: np.ndarray) -> np.ndarray:
        predicted = extra[0] * expected + 1e4 * extra[1] + extra[2] * values
        return np.asarray(np.log(seen / predicted) / _GAP_NOISE)

    fit = least_squares(errors, [1, 0.1, 0.01], bounds=([0.7, 0, 0], [1.5, 10, 2]), loss="cauchy")
    return float(_loss(fit.fun))
