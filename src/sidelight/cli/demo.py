import secrets
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sidelight.cli.output import Format, Seed, emit
from sidelight.errors import SidelightError, require_extra

if TYPE_CHECKING:
    from rich.console import RenderableType

    from sidelight.report.page.document import Pair

_FAMILIES = {
    "nucleus": "timing a top-p sampler on distilgpt2's logits",
    "stream": "auditing a local LLM server, directly and through the proxy",
    "gemm": "tracing a network's matrix multiplies, plain and hardened",
}


def command(
    out: Annotated[Path, typer.Option(help="The folder for the results and report.html.")] = Path(
        "sidelight-demo"
    ),
    family: Annotated[
        list[str] | None,
        typer.Option(help="nucleus, stream or gemm; may be repeated.", show_default="all"),
    ] = None,
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Also run the slower demos: the prompt cache, counters, batches and "
            "distilgpt2's layers.",
        ),
    ] = False,
    output_format: Format = "text",
    seed: Seed = None,
) -> None:
    """Audit, fix and audit again, for each family of leaks, on small real models."""
    named = list(dict.fromkeys(name.lower() for name in family or _FAMILIES))
    if unknown := set(named) - set(_FAMILIES):
        raise SidelightError(f'--family: "{min(unknown)}" is not one of {", ".join(_FAMILIES)}')
    require_extra("models", "torch", "transformers")
    from sidelight.demo import families as runner
    from sidelight.files.disk import write_atomic
    from sidelight.report.page.document import render
    from sidelight.stats import Plan
    from sidelight.terminal import note

    out.mkdir(parents=True, exist_ok=True)
    plan = Plan(seed=secrets.randbits(32) if seed is None else seed)
    loops: dict[str, Pair] = {}
    report = out / "report.html"
    numbers = count(1)

    def announce(name: str) -> None:
        note(f"[{next(numbers)}/{len(named)}] {name}: {_FAMILIES[name]}")

    try:
        for name, loop in runner.run(named, plan, announce, full=full):
            loops[name] = loop
            for side, result in loop.audits:
                write_atomic(out / f"{name}-{side.lower()}.json", result.model_dump_json())
    except KeyboardInterrupt:
        left = " ".join(f"--family {name}" for name in named if name not in loops)
        note(f"Interrupted. Finished demos are in {out}; for the rest, run this with {left}.")
        raise
    finally:
        loops = {name: loops[name] for name in named if name in loops}
        if loops:
            write_atomic(report, render(loops.values()))
    families = {
        name: {"fix": loop.fix, "cost": loop.cost, "verdicts": _verdicts(loop)}
        for name, loop in loops.items()
    }
    data = {"seed": plan.seed, "report": str(report), "families": families}
    emit(data, _text(list(loops.values()), report), output_format, None)


def _verdicts(loop: "Pair") -> dict[str, dict[str, str]]:
    before, after = ({f.check: f.verdict for f in result.findings} for _, result in loop.audits)
    return {name: {"before": before[name], "after": after.get(name, "skipped")} for name in before}


def _text(loops: "list[Pair]", report: Path) -> "RenderableType":
    from rich import box
    from rich.console import Group
    from rich.table import Table

    from sidelight.report.formats.text import plain, verdict_text

    parts: list[RenderableType] = []
    table = Table("Family", "Check", "Before", "After", box=box.SIMPLE_HEAD)
    for loop in loops:
        parts.append(plain(""))
        parts.append(plain(loop.title, "bold"))
        for side, result in loop.audits:
            parts += [plain(f"  {side}, {f.check}: {f.summary}") for f in result.findings]
        parts.append(plain(f"  Fix: {loop.fix}. {loop.cost}", "bold"))
        for check, verdicts in _verdicts(loop).items():
            table.add_row(loop.title, check, *map(verdict_text, verdicts.values()))
    return Group(*parts, table, plain(f"Open {report} for the pictures."))
