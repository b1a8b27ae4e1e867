"""Run sampling steps under Valgrind."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from sidelight.nucleus.samplers.adapters import SamplerSpec
from sidelight.nucleus.samplers.child_sampler import ChildSampler
from sidelight.probes import child, valgrind
from sidelight.probes.valgrind_records import Instruction, Uses, input_uses, instruction_counts
from sidelight.terminal import progress


@dataclass(frozen=True)
class TraceObserver:
    spec: SamplerSpec
    rows_file: Path
    sampler: child.Child
    folder: Path

    def counts(self, rows: Sequence[int]) -> Iterator[Counter[Instruction]]:
        """How often each instruction runs in a step on each row, all from one process state."""
        with progress(f"Tracing {len(rows)} steps"):
            pids = self.sampler.call(ChildSampler.trace, list(rows))
        for pid in pids:
            record = valgrind.record_of(self.folder, pid)
            with record.open(errors="replace") as lines:
                yield instruction_counts(lines)
            record.unlink()

    def uses(self, rows: Sequence[int]) -> Uses:
        """Where the logits decide an address or a branch. This takes a second, slower child."""
        with _under("memcheck", self.spec, self.rows_file) as (sampler, folder):
            pids = sampler.call(ChildSampler.trace, list(rows))
            logs = [valgrind.record_of(folder, pid).read_text(errors="replace") for pid in pids]
        return input_uses("".join(logs))


@contextmanager
def tracing(spec: SamplerSpec, rows_file: Path) -> Iterator[TraceObserver]:
    with _under("callgrind", spec, rows_file) as (sampler, folder):
        yield TraceObserver(spec, rows_file, sampler, folder)


@contextmanager
def _under(tool: str, spec: SamplerSpec, rows_file: Path) -> Iterator[tuple[child.Child, Path]]:
    with tempfile.TemporaryDirectory(prefix="sidelight-") as name:
        folder = Path(name)
        command = valgrind.command(tool, folder)
        with child.started(under=command) as sampler:
            with progress(f"Starting the sampler under {tool.title()}"):
                sampler.call(ChildSampler, spec, rows_file)
            yield sampler, folder
