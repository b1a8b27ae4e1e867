"""The llama-server command line and environment for a lab's settings."""

import os
import shutil

from sidelight.errors import SidelightError
from sidelight.lab.gguf_conversion import gguf_file
from sidelight.lab.settings import CONTEXT_TOKENS, SERVED_NAME, LabSettings

# llama.cpp's own n-gram defaults (12 to 24 tokens) suit long rewrites of code, and draft next to
# nothing in a short answer.
_MATCH_TOKENS = 3


def invocation(settings: LabSettings, host: str, port: int) -> tuple[list[str], dict[str, str]]:
    # llama-server takes any option from these variables, which would overrule the settings.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))
    }
    keys = {"LLAMA_API_KEY": ",".join(settings.api_keys)} if settings.api_keys else {}
    return command_line(settings, host, port), environment | keys


def command_line(settings: LabSettings, host: str, port: int) -> list[str]:
    """Holds no keys: other users of the machine can read a command line."""
    program = shutil.which("llama-server")
    if program is None:
        raise SidelightError(
            "llama-server is not on PATH: run micromamba install -c conda-forge llama.cpp, "
            "or use --engine builtin"
        )
    options = {
        "--model": gguf_file(settings.target_name),
        "--alias": SERVED_NAME,
        "--host": host,
        "--port": port,
        "--threads": settings.threads,
        "--ctx-size": CONTEXT_TOKENS,
        **_speculation(settings),
    }
    switches = ["--offline", "--no-webui"]
    if settings.cache == "off":
        switches.append("--no-cache-prompt")
    return [program, *(str(word) for option in options.items() for word in option), *switches]


def _speculation(settings: LabSettings) -> dict[str, object]:
    match settings.speculation:
        case "off":
            return {}
        case "draft":
            return {
                "--spec-type": "draft-simple",
                "--spec-draft-model": gguf_file(settings.draft_name),
                "--spec-draft-n-max": settings.draft_window,
                "--spec-draft-p-min": 0,
            }
        case "lookup":
            return {
                "--spec-type": "ngram-simple",
                "--spec-ngram-simple-size-n": min(_MATCH_TOKENS, settings.draft_window),
                "--spec-ngram-simple-size-m": settings.draft_window,
            }
        case "pool":
            return {
                "--spec-type": "ngram-mod",
                "--spec-ngram-mod-n-match": _MATCH_TOKENS,
                "--spec-ngram-mod-n-min": 1,
                "--spec-ngram-mod-n-max": settings.draft_window,
            }
