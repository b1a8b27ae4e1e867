import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from sidelight.cli import build_app

WORKFLOW = Path(__file__).parents[2] / "examples" / "github-actions.yml"


def test_the_workflow_passes_actionlint():
    if not shutil.which("actionlint"):
        pytest.skip("actionlint is not on PATH (conda-forge has it)")
    run = subprocess.run(["actionlint", WORKFLOW], capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout) == (0, "")


def test_the_workflow_uses_commands_and_flags_that_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("sidelight.toml").touch()
    steps = yaml.safe_load(WORKFLOW.read_text())["jobs"]["audit"]["steps"]
    lines = [step["run"] for step in steps if step.get("run", "").startswith("sidelight ")]
    assert len(lines) == 1
    for line in lines:
        command, words = typer.main.get_command(build_app()), shlex.split(line)[1:]
        context = None
        while hasattr(command, "commands"):
            context = typer.Context(command, parent=context)
            command = command.commands[words.pop(0)]
        command.make_context(command.name, words, parent=context)
