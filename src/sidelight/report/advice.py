"""What to do about a finding, for the very target that it was made on."""

import re
import shlex
from urllib.parse import urlsplit

from sidelight.engines import ENGINES
from sidelight.findings import Finding, Result, Target

_PROXY = "`sidelight proxy`"
_PROXY_PORT = 8000
_SETTLED_BY = {
    "endpoint": "Audit again with `--effort thorough`, or while the server is idle.",
    "sampler": "Audit again with a larger `--seconds`, or on a quieter machine.",
    "timings": "Add measurements, or accept a larger `--min-effect`.",
    "capture": "Capture more answers, or audit the server itself with `audit endpoint`.",
    "model": "Audit again with a larger `--input`, or another `--python`.",
}
_FLAG = re.compile(r"--[a-z][a-z-]+")


def fix(target: Target, finding: Finding) -> str:
    """A leak's fix, with its commands made to run as they stand."""
    if finding.verdict != "leak":
        return ""
    if (target.kind, target.name) == ("sampler", "llama-cpp") and "sample_top_p" in finding.fix:
        return ENGINES["llama.cpp"].sampler_advice  # older results name a Python function
    if _PROXY not in finding.fix:
        return finding.fix
    if target.kind != "endpoint":
        command = '`sidelight proxy --upstream "$SERVER"`'
        return f"{finding.fix.replace(_PROXY, command)} Set SERVER to its URL first."
    return finding.fix.replace(_PROXY, f"`{_proxy_command(target.name)}`")


def _proxy_command(url: str) -> str:
    words = ["sidelight", "proxy", "--upstream", url.replace("`", "%60")]
    try:
        if urlsplit(url).port == _PROXY_PORT:  # as vLLM's is
            words += ["--listen", f"127.0.0.1:{_PROXY_PORT + 1}"]
    except ValueError:
        pass
    return shlex.join(words)


def with_fixes(result: Result) -> Result:
    found = [f.model_copy(update={"fix": fix(result.target, f)}) for f in result.findings]
    return result.model_copy(update={"findings": found})


def was_interrupted(finding: Finding) -> bool:
    return finding.verdict == "inconclusive" and "the audit was interrupted" in finding.summary


def next_step(result: Result, finding: Finding | None) -> str:
    """What would settle a check that gave no answer."""
    if finding is None:
        return "Audit again, with this check among `--checks`."
    if finding.verdict == "skipped":
        return "Supply what it lacks, and audit again."
    if was_interrupted(finding):
        return "Audit again, and let it finish."
    if flags := dict.fromkeys(_FLAG.findall(finding.summary)):
        return f"Audit again with {' or '.join(f'`{flag}`' for flag in flags)}, as it says."
    if "requests failed" in finding.summary and result.target.kind == "timings":
        return "Measure again, with requests that succeed."
    if "budget" in finding.summary and result.target.kind == "endpoint":
        return "Audit again with a larger `--max-requests`."
    if result.settings.get("effort") == "thorough":
        return "Audit again while the server is idle, or accept a larger `--min-effect`."
    return _SETTLED_BY.get(result.target.kind, "Audit again with more samples.")
