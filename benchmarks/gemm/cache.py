"""What a measured Flush+Reload observer recovers of a network. Needs two idle cores.

python -m benchmarks.gemm.cache --python CONDA/bin/python [--model MODULE:FACTORY] [--passes 20]
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from sidelight.gemm.search.inference import infer
from sidelight.gemm.search.passes import line_up, split_passes
from sidelight.gemm.search.priors import Priors, Public
from sidelight.gemm.search.scoring import Truth, among_candidates
from sidelight.gemm.tracing.cache_observer import watch_command

SERVER = """
import json, pathlib, sys, time, types, torch
sys.modules["sidelight"] = types.ModuleType("sidelight")
sys.modules["sidelight"].__path__ = [sys.argv[1]]
from sidelight.gemm.workloads.torch_truth import RecordingMode
from sidelight.gemm.workloads.torch_queries import from_config, from_factory
torch.backends.mkldnn.enabled = False
torch.backends.nnpack.set_flags(False)
torch.set_grad_enabled(False)
model, example, _ = (from_factory if ":" in sys.argv[2] else from_config)(sys.argv[2], None)
with RecordingMode(example, model) as mode:
    outputs = model.eval()(example)[0].shape[-1]
for _ in range(int(sys.argv[3])):
    time.sleep(0.25)  # between two queries
    model(example)
shape = example.shape[1:] if example.dim() == 4 else example.shape
pathlib.Path(sys.argv[4]).write_text(json.dumps([mode.recorder.truth(shape), outputs]))
"""


def pairs_of(products, truth, blocking):
    """Observed products beside the true shapes: in order if they are as many, else lined up."""
    if len(products) == len(truth.products):
        return list(zip(products, truth.products, strict=True))
    true = [[sum(axis) for axis in blocking.ranges(blocking.panels(*s))] for s in truth.products]
    seen = [[sum(axis) for axis in (p.m, p.n, p.k)] for p in products]
    return [(products[at], truth.products[place]) for place, at in line_up(true, seen)[1]]


def held(pairs):
    return sum(
        all(low <= size <= high for size, (low, high) in zip(shape, (p.m, p.n, p.k), strict=True))
        for p, shape in pairs
    )


def report(trace, truth, public):
    found, blocking = infer(trace, Priors(), public), trace.libraries[0].blocking
    passes = split_passes(found.reading.products, trace.passes, None)
    exact = [
        sum(p.panels == tuple(blocking.panels(*shape)) for p, shape in pairs_of(g, truth, blocking))
        for g in passes
    ]
    print(f"{trace.libraries[0]}: {len(truth.products)} true products")
    print("products with exact loop counts, pass by pass:", exact)
    pairs = pairs_of([bound.product for bound in found.bounds], truth, blocking)
    print(f"after voting: {len(found.bounds)} products, {held(pairs)} ranges hold the truth")
    print(f"{len(passes)} passes were in sight")
    pairs = [(p, shape) for p, shape in pairs if p.path == "blocked"]
    for at, axis in enumerate("mnk"):
        middles = [sum(getattr(product, axis)) / 2 for product, _ in pairs]
        true = [shape[at] for _, shape in pairs]
        print(f"correlation of {axis}: {np.corrcoef(middles, true)[0, 1]:.3f}")
    among = among_candidates(found, truth, Priors(), public)
    print(f"candidates: {found.after:,}; the truth is among them: {among}", *found.notes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="a Python whose torch uses OpenBLAS")
    parser.add_argument("--model", default="microsoft/resnet-50")
    parser.add_argument("--passes", default="20")
    options = parser.parse_args()
    package = Path(__file__).parents[2] / "src" / "sidelight"
    with tempfile.NamedTemporaryFile() as told:
        arguments = [str(package), options.model, options.passes, told.name]
        trace = watch_command([options.python, "-c", SERVER, *arguments])
        stored, outputs = json.loads(Path(told.name).read_text())
    truth = Truth.from_json(stored)
    report(trace, truth, Public(truth.wiring.input, outputs))


if __name__ == "__main__":
    main()
