"""Runs the passive stream checks on capture files."""

from collections.abc import Sequence
from pathlib import Path

from sidelight.checks import registry
from sidelight.checks.selection import min_effect_warnings, plan_for, selected
from sidelight.findings import Result, Target
from sidelight.stats import Plan
from sidelight.stream.capture.reader import read_captures

_ANALYSES = {
    name: check.run_on_capture
    for name, check in registry.of_audit("endpoint").items()
    if hasattr(check, "run_on_capture")
}


def audit_capture(
    paths: Sequence[Path],
    plan: Plan,
    checks: Sequence[str] | None = None,
    *,
    classes_from_folders: bool = False,
) -> Result:
    names = list(_ANALYSES) if checks is None else selected(checks, _ANALYSES)
    capture = read_captures(paths, classes_from_folders=classes_from_folders)
    shared = plan.share(len(names))
    return Result.of(
        Target(kind="capture", name=", ".join(sorted(map(str, paths)))),
        [_ANALYSES[name](capture.traces, plan_for(name, names, shared)) for name in names],
        seed=plan.seed,
        warnings=capture.warnings + min_effect_warnings(names, plan),
        required=() if checks is None else names,
        settings={"checks": names, "answers": len(capture.traces)},
    )
