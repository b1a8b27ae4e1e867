"""What every audit command shares: its plan, its output and its exit code."""

import inspect
import re
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sidelight.cli.output import Baseline, FailOn, Out, Seed, show
from sidelight.errors import SidelightError

if TYPE_CHECKING:
    from rich.console import RenderableType

    from sidelight.findings import Result
    from sidelight.report.gate import Gate
    from sidelight.stats import MinEffect

_EFFECT_UNITS = {"": 1.0, "s": 1.0, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9, "%": 0.01}


def audit_command(audit: Callable[..., "Result"]) -> Callable[..., None]:
    """Make a command of a function that takes its own options and `plan`, and returns a result."""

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
        from sidelight.findings import Result
        from sidelight.report.gate import Gate
        from sidelight.report.wording import named
        from sidelight.stats import Plan
        from sidelight.terminal import note
        from sidelight.text import printable

        if not 0 < alpha < 1:
            raise SidelightError(f"--alpha must lie between 0 and 1, not {alpha}")
        seed = secrets.randbits(32) if seed is None else seed
        plan = Plan(alpha, seed, None if min_effect is None else _parse_effect(min_effect))
        gate = Gate(fail_on, Result.load(baseline) if baseline else None)
        result = audit(plan=plan, **options)
        settings = {"alpha": alpha, "min_effect": min_effect, **result.settings}
        result = result.model_copy(update={"seed": seed, "settings": settings})
        if gate.baseline and gate.baseline.target != result.target:
            note(
                f"{baseline} accepts nothing here: its target is "
                f"{printable(named(gate.baseline.target))}."
            )
        show(_render(result, gate, output_format), out)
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
    return command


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
