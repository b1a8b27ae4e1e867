"""What every audit command shares: its plan, its output and its exit code."""

import inspect
import re
import secrets
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sidelight.cli.output import Baseline, FailOn, Out, Seed, show
from sidelight.errors import SidelightError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from sidelight.findings import Result, Target
    from sidelight.report.gate import Gate
    from sidelight.stats import MinEffect

_EFFECT_UNITS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9, "%": 0.01}

Audit = Generator["Target", None, "Result"]
"""An audit checks its options and yields its target. Only after that may it read or send anything,
so `audit all` can check every target before it starts on the first."""


def audit_command(audit: Callable[..., Audit]) -> Callable[..., None]:
    """Make a command of a function that takes its own options and `plan`."""

    def command(
        *,
        output_format: Annotated[
            Literal["text", "json", "sarif", "junit"],
            typer.Option("--format", help="How to print."),
        ] = "text",
        out: Out = None,
        seed: Seed = None,
        alpha: Annotated[float, typer.Option(help="False-alarm rate of the whole run.")] = 0.001,
        min_effect: Annotated[
            str | None,
            typer.Option(
                help="What a run must be able to see to say 'clear': 0.002, 2ms or 5%.",
                show_default="each check's own",
            ),
        ] = None,
        baseline: Baseline = None,
        fail_on: FailOn = "info",
        **options: Any,
    ) -> None:
        from sidelight.report.advice import was_interrupted
        from sidelight.report.baselines import read_baselines
        from sidelight.report.gate import Gate
        from sidelight.report.wording import named
        from sidelight.terminal import note
        from sidelight.text import printable

        gate = Gate(fail_on, read_baselines(baseline or ()))
        _, run = prepared(audit, seed=seed, alpha=alpha, min_effect=min_effect, **options)
        result = run()
        if baseline and not gate.baselines_of(result):
            held = f"its target is {named(gate.baselines[0].target)}" if gate.baselines else "empty"
            note(printable(f"{baseline[0]} accepts nothing here: {held}."))
        gate = Gate(fail_on, gate.baselines_of(result))  # a folder's other targets are not missed
        show(_render(result, gate, output_format), out)
        if left := ",".join(f.check for f in result.findings if was_interrupted(f)):
            note(f"Interrupted. For the remaining verdicts, run this again with --checks {left}.")
        raise typer.Exit(gate.exit_code(result))

    parameters = [
        parameter
        for function in (audit, command)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("plan", "options")
    ]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    command.__doc__ = audit.__doc__
    command.audit = audit  # type: ignore[attr-defined]
    return command


def prepared(
    audit: Callable[..., Audit],
    *,
    seed: int | None,
    alpha: float,
    min_effect: str | None,
    **options: Any,
) -> tuple["Target", Callable[[], "Result"]]:
    """Check an audit's options. Gives its target, and the function that carries it out."""
    from sidelight.report.advice import with_fixes
    from sidelight.stats import Plan

    if not 0 < alpha < 1:
        raise SidelightError(f"--alpha must lie between 0 and 1, not {alpha}")
    seed = secrets.randbits(32) if seed is None else seed
    plan = Plan(alpha, seed, None if min_effect is None else _parse_effect(min_effect))
    steps = audit(plan=plan, **options)

    def run() -> "Result":
        try:
            next(steps)
        except StopIteration as finished:
            result: Result = finished.value
        settings = {"alpha": alpha, "min_effect": min_effect, **result.settings}
        return with_fixes(result).model_copy(update={"seed": seed, "settings": settings})

    return next(steps), run


def _render(result: "Result", gate: "Gate", output_format: str) -> "RenderableType":
    from sidelight.report.formats import junit, sarif, text

    if output_format == "json":
        return result.model_dump_json()
    if output_format == "text":
        return text.render(result, gate)
    return {"sarif": sarif.render, "junit": junit.render}[output_format]([result], gate)


def _parse_effect(text: str) -> "MinEffect":
    from sidelight.stats import MinEffect

    number, unit = re.split(r"\s*(?=[a-zµ%]*$)", text.strip().lower(), maxsplit=1)
    try:
        return MinEffect(float(number) * _EFFECT_UNITS[unit], relative=unit == "%")
    except (KeyError, ValueError) as error:
        raise SidelightError(
            f'--min-effect: "{text}" is not an amount above 0, such as 0.002, 2ms or 5%'
        ) from error
