"""Whether the ranges inferred for random shapes hold the truth, and whether they are tight.

python -m benchmarks.gemm.shapes LIBRARY... [--shapes 500]

A LIBRARY is a file that exports sgemm_: OpenBLAS, or PyPI's libtorch_cpu.so for MKL. A range is
tight if the shapes at both of its ends, traced too, run the very same loops.
"""

import argparse
from statistics import median

from testbed.gemm_shapes import ends_alike, holding, random_shapes, ranges, traced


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
