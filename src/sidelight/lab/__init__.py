"""Real engines to audit, and their draft-and-verify decoder. See docs/lab.md."""

from sidelight.lab.builtin.generation import speculative_generate
from sidelight.lab.process import LabServer, serve
from sidelight.lab.settings import LabSettings

__all__ = ["LabServer", "LabSettings", "serve", "speculative_generate"]
