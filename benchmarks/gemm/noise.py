"""Candidates left against noise, for each simulated observer over one real trace.

python -m benchmarks.gemm.noise --python CONDA/bin/python [--model NAME] [--passes 10]
"""

import argparse

import numpy as np

from sidelight.gemm.model_tracing import Setup, trace_model
from sidelight.gemm.search.inference import infer
from sidelight.gemm.search.priors import Priors
from sidelight.gemm.search.scoring import among_candidates, ranges_holding
from sidelight.gemm.simulated_observers import OBSERVERS, observe
from sidelight.gemm.summary import count_text

NOISES = (0.0, 0.003, 0.01, 0.03, 0.1)


def report(subject):
    for observer in OBSERVERS:
        for noise in NOISES:
            seen = observe(subject.trace, observer, noise, np.random.default_rng(0))
            found = infer(seen, Priors(), subject.public, compared=False)
            among = among_candidates(found, subject.truth, Priors(), subject.public)
            print(
                f"{observer}, noise {noise}: {count_text(found.after)} left, truth among them: "
                f"{among}; {ranges_holding(found, subject.truth)} of {len(found.bounds)} hold",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="a Python whose torch uses OpenBLAS (default: this one)")
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--passes", type=int, default=10)
    options = parser.parse_args()
    report(trace_model(options.model, Setup(passes=options.passes, python=options.python)))


if __name__ == "__main__":
    main()
