"""Ollama."""

from sidelight.engines._engine import Engine

ENGINE = Engine(
    name="ollama",
    title="Ollama",
    owned_by="library",
    fingerprint="fp_ollama",
    banner="Ollama is running",
    status_routes=("/api/ps",),
    advice={
        "prompt-cache": "no setting turns the prompt cache off or divides it: run one Ollama for "
        "each tenant",
        "counters": "keep /api/ps and the other /api routes from tenants",
    },
    advice_tested=True,
)
