"""Demo: audits a top-p sampler for timing leaks, then audits Sidelight's replacement for it."""

import sys

import numpy as np

from sidelight.audits.sampler.audit import SamplerAudit
from sidelight.audits.sampler.session import BATCH_SIZES
from sidelight.demo import plain_sampler
from sidelight.demo.interrupts import finished
from sidelight.engines import ENGINES
from sidelight.files.models import DEFAULT_MODEL
from sidelight.nucleus.samplers.adapters import Rows, SamplerSpec
from sidelight.nucleus.samplers.llama_cpp import find_libllama
from sidelight.nucleus.samplers.sample_text import text_rows
from sidelight.nucleus.samplers.timing import Bench
from sidelight.report.page.document import Pair
from sidelight.stats import Plan
from sidelight.terminal import note

_COST_ROWS = 128
_CHECKS = ("sampler-timing", "nucleus-fingerprint")  # the demo must run without Valgrind


def logits() -> Rows:
    import torch

    torch.set_num_threads(1)  # the other core may be running the stream family's engine
    return text_rows(DEFAULT_MODEL)


def run(plan: Plan, *, full: bool, rows: Rows | None = None) -> Pair:
    rows = logits() if rows is None else rows
    fixed, fix = "sidelight", "sidelight.sampling.sample_top_p"
    if find_libllama():
        leaky, owner = "llama-cpp", "llama.cpp's"
        if sys.platform == "linux":
            fixed, fix = "llama-cpp+sidelight", ENGINES["llama.cpp"].sampler_fix
    else:
        leaky, owner = f"{plain_sampler.__name__}:top_p", "the NumPy one"
        note("llama.cpp is not installed, so a plain NumPy sampler is audited in its place.")
    batches = BATCH_SIZES if full else (1,)
    before, after = (
        finished(
            SamplerAudit(SamplerSpec(name), checks=_CHECKS, batch_sizes=batches).on_rows(rows, plan)
        )
        for name in (leaky, fixed)
    )
    some = rows[plan.rng("cost").choice(len(rows), _COST_ROWS, replace=False)]
    ours, theirs, transformers = (_mean_s(name, some) for name in (fixed, leaky, "hf"))
    cost = (
        f"{theirs / ours:.1f}× the speed of {owner} and {transformers / ours:.0f}× that of "
        "transformers', by mean step time"
    )
    return Pair(before, after, "Nucleus", f"`{fix}`", cost)


def _mean_s(name: str, rows: Rows) -> float:
    bench = Bench.of(SamplerSpec(name).build(rows.shape[1]), rows)
    return float(bench.time_rows(np.arange(len(rows))).mean())
