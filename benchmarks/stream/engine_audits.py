"""Run `sidelight audit endpoint` on real engines, for docs/measurements/endpoints.md.

    python -m benchmarks.stream.engine_audits RIG... [--runs N] [--label L] [-- AUDIT FLAGS]

Results go to out/engines, and a run that is already there is not made again.
"""

import argparse
import os
import subprocess
import sys
import time

from benchmarks.stream.real_parts import FOLDER, RIGS
from sidelight.findings import Result


def audit(target, flags, out):
    command = [sys.executable, "-m", "sidelight", "audit", "endpoint", *target, *flags]
    env = os.environ | {"FIRST_KEY": "A", "OTHER_KEY": "B"}
    start = time.monotonic()
    subprocess.run([*command, "--format", "json", "--out", out], env=env, check=False)
    out.with_suffix(".seconds").write_text(f"{time.monotonic() - start:.0f}")


def show(out):
    if not out.exists():
        print(f"{out.stem}: failed", flush=True)
        return
    result, took_s = Result.load(out), out.with_suffix(".seconds").read_text()
    spent = result.settings
    print(f"{out.stem}: {took_s} s, {spent['requests']} requests, {spent['prompt_tokens']} tokens")
    for found in result.findings:
        print(f"  {found.check}: {found.verdict} ({found.severity}). {found.summary}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rigs", nargs="+", choices=RIGS)
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--label", default="default")
    split = [*sys.argv, "--"].index("--")
    options, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in options.rigs:
        outs = [FOLDER / f"{name}.{options.label}.{run}.json" for run in range(options.runs)]
        for out in filter(os.path.exists, outs):
            show(out)
        if due := [out for out in outs if not out.exists()]:
            with RIGS[name]() as target:
                for out in due:
                    audit(target, flags, out)
                    show(out)
