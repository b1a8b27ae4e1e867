"""Whether the ranges inferred for random shapes hold the truth, and whether they are tight.

python benchmarks/gemm/shapes.py LIBRARY... [--shapes 500]

A LIBRARY is a file that exports sgemm_: OpenBLAS, or PyPI's libtorch_cpu.so for MKL. A range is
tight if the shapes at both of its ends, traced too, run the very same loops.
"""

import argparse
from math import prod
from statistics import median

import numpy as np

from sidelight.gemm.decode.products import read_products
from sidelight.gemm.tracing.child import run_child, thread_settings
from sidelight.gemm.tracing.tracer import trace_of


def random_shapes(count, seed=0):
    """Log-uniform from 16 to 1,600, above the size at which AVX-512 builds skip their loops."""
    drawn = np.exp(np.random.default_rng(seed).uniform(np.log(16), np.log(1600), (4 * count, 3)))
    return [shape for shape in drawn.astype(int).tolist() if prod(shape) > 1e6][:count]


def traced(library, shapes, precision="float32", threads=1):
    job = {"library": library, "precision": precision, "shapes": shapes}
    _, log = run_child("known_shapes", job, environment=thread_settings(threads))
    products = read_products(trace_of(log, library)).products
    assert len(products) == len(shapes)
    return products


def ranges(product):
    return product.m, product.n, product.k


def holding(shapes, products):
    return sum(
        all(low <= size <= high for size, (low, high) in zip(shape, ranges(p), strict=True))
        for shape, p in zip(shapes, products, strict=True)
    )


def ends_alike(library, shapes, products, precision="float32"):
    """How many ends of ranges ran the same loops, of those that ran loops at all."""
    ends = [
        ([*shape[:axis], end, *shape[axis + 1 :]], product)
        for shape, product in zip(shapes, products, strict=True)
        for axis, bounds in enumerate(ranges(product))
        for end in bounds
    ]
    again = traced(library, [shape for shape, _ in ends], precision)
    pairs = zip(again, ends, strict=True)
    alike = [end.panels == product.panels for end, (_, product) in pairs if end.path == "blocked"]
    return sum(alike), len(alike)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="+")
    parser.add_argument("--shapes", type=int, default=500)
    options = parser.parse_args()
    shapes = random_shapes(options.shapes)
    for library in options.libraries:
        for precision, threads in (("float32", 1), ("float64", 1), ("float32", 2)):
            products = traced(library, shapes, precision, threads)
            blocked = [product for product in products if product.path == "blocked"]
            widths = [
                median(b[1] - b[0] + 1 for b in axis)
                for axis in zip(*map(ranges, blocked), strict=True)
            ]
            line = (
                f"{products[0].library}, {threads} threads: {holding(shapes, products)} of "
                f"{len(shapes)} hold, {len(blocked)} bounded, median widths {widths}"
            )
            if threads == 1 and precision == "float32" and products[0].library.name == "OpenBLAS":
                line += ", {} of {} ends alike".format(*ends_alike(library, shapes, products))
            print(line, flush=True)


if __name__ == "__main__":
    main()
