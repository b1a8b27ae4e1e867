"""Every check. The module of the same name defines its `CHECK`."""

from importlib import import_module

from sidelight.findings import Check

NAMES = (
    "timings",
    "sampler-timing",
    "sampler-trace",
    "sampler-cache",
    "nucleus-fingerprint",
    "token-length",
    "speculation-bursts",
    "draft-oracle",
    "prompt-cache",
    "topic",
    "counters",
    "gemm-shape",
)


def lookup(name: str) -> Check:
    audit = {"timings": "timings", "gemm": "model", "sampler": "sampler", "nucleus": "sampler"}
    folder = audit.get(name.partition("-")[0], "endpoint")
    check: Check = import_module(f"sidelight.checks.{folder}.{name.replace('-', '_')}").CHECK
    return check
