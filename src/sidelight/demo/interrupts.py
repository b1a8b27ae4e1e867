"""Ctrl-C, in the middle of a loop."""

from sidelight.findings import Result
from sidelight.report.advice import was_interrupted, with_fixes


def finished(result: Result) -> Result:
    """An audit takes a Ctrl-C as its own end, but the demo must end too."""
    if any(map(was_interrupted, result.findings)):
        raise KeyboardInterrupt
    return with_fixes(result)
