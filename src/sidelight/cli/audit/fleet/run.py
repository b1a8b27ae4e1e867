"""One run over the targets: each result is saved as it comes."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sidelight.cli.audit.fleet.folder import Folder
from sidelight.cli.audit.fleet.schedule import Checked, run_jobs
from sidelight.cli.audit.fleet.targets import Job
from sidelight.errors import SidelightError
from sidelight.findings import Result
from sidelight.report.baselines import read_baselines
from sidelight.report.gate import Gate
from sidelight.report.overview import Pair, standing
from sidelight.report.wording import tally
from sidelight.terminal import note
from sidelight.text import encodable, printable


@dataclass
class Run:
    jobs: Mapping[str, Checked]
    config: Path
    folder: Folder
    baselines: list[Result]
    interrupted: bool = False
    _results: dict[str, Result] = field(default_factory=dict)

    @classmethod
    def of(
        cls, jobs: Mapping[str, Checked], config: Path, out: Path, baselines: list[Path]
    ) -> "Run":
        known = read_baselines(baselines, jobs)
        for name, (job, target) in jobs.items():
            # A single audit's result is known by its address, unless its file has a target's name.
            known = [old.labelled(name) if old.target == target else old for old in known]
            try:
                own = read_baselines(job.baselines)
            except SidelightError as error:
                raise SidelightError(f'{config}: target "{name}": {error}') from None
            known += [
                old.labelled(name) for old in own if len(own) == 1 or old.target.label == name
            ]
        return cls(jobs, config, Folder(out), known)

    def audit(self, *, resume: bool, limit_s: float) -> None:
        if self.folder.is_unfinished and not resume:
            note("The last run here was interrupted. This one starts again; --resume would not.")
        self._results = self.folder.start([job for job, _ in self.jobs.values()], resume=resume)
        if self._results:
            note(f"Resuming: {len(self._results):,} of {len(self.jobs):,} are already audited.")
        try:
            run_jobs(
                [checked for name, checked in self.jobs.items() if name not in self._results],
                limit_s=limit_s,
                starting=lambda job: self._say(
                    len(self._results) + 1, job, f"auditing the {job.kind}"
                ),
                finished=lambda job, result: self._keep(job, result, done=not result.error),
                cut_short=lambda job, result: self._keep(job, result, done=False),
            )
        except KeyboardInterrupt:
            self.interrupted = True

    @property
    def results(self) -> list[Result]:
        cause = "the run was interrupted before it had a verdict"
        return [
            self._results.get(name) or self._placed(job, Result.of(target, [], error=cause))
            for name, (job, target) in self.jobs.items()
        ]

    @property
    def gate(self) -> Gate:
        thresholds = {
            finding.id: self.jobs[name][0].fail_on
            for name, result in self._results.items()
            for finding in result.findings
        }
        return Gate(baseline=self.baselines, own_thresholds=thresholds)

    def _placed(self, job: Job, result: Result) -> Result:
        path = Path(os.path.relpath(self.config))
        file = encodable(path.name if ".." in path.parts else path.as_posix())
        settings = result.settings | {"config_file": file, "config_line": job.line}
        return result.labelled(job.name).model_copy(update={"settings": settings})

    def _keep(self, job: Job, result: Result, *, done: bool) -> None:
        self._results[job.name] = result = self._placed(job, result)
        try:
            self.folder.save(job, result, done=done)
        except SidelightError as error:
            self._results[job.name] = result = result.model_copy(update={"error": str(error)})
        own = [old for old in self.baselines if old.target.label == job.name]
        counts = standing(Pair(result), Gate(baseline=own)).counts
        said = ", ".join(tally(count, status) for status, count in counts.items())
        self._say(len(self._results), job, f"failed: {result.error}" if result.error else said)

    def _say(self, number: int, job: Job, text: str) -> None:
        note(printable(f"[{number}/{len(self.jobs)}] {job.name}: {text}"))
