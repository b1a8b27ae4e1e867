from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sidelight.cli.audit.options import audit_command

if TYPE_CHECKING:
    from sidelight.findings import Result
    from sidelight.stats import Plan


@audit_command
def command(
    file: Annotated[Path, typer.Argument(help="CSV of class,seconds, in the order measured.")],
    *,
    plan: "Plan",
) -> "Result":
    """Test whether two classes of durations, from any harness, differ."""
    from sidelight.checks.timings.timings import order_warnings, timings
    from sidelight.files.durations import read_durations
    from sidelight.findings import Result, Target

    finding = timings(read_durations(file), plan)
    target = Target(kind="timings", name=str(file))
    return Result.of(target, [finding], warnings=order_warnings(finding))
