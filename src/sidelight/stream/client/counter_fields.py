"""Figures that a server states outright, in its answers and on its status routes."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sidelight.engines import ENGINES
from sidelight.stream.client.endpoint import Page
from sidelight.stream.records import Reply

STATUS_ROUTES = sorted({route for engine in ENGINES.values() for route in engine.status_routes})

Figures = dict[str, float | str]

_CACHE = re.compile(r"cache", re.IGNORECASE)
_DRAFT = re.compile(r"draft|specul|(?<![a-z])spec(?![a-z])|accept(ed|ance)|rejected", re.IGNORECASE)
_ACTIVITY = re.compile(r"token|prompt|decode|task|predict|expires_at", re.IGNORECASE)
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*)(\{.*\})? +(\S+)", re.MULTILINE)
_LISTED = re.compile(r"\[\d+\]|\{.*\}")
_MAX_DEPTH = 8


def is_hit_count(name: str) -> bool:
    return bool(_CACHE.search(name)) and not re.search("miss|creat|writ|uncached", name)


def stated_in(reply: Reply) -> dict[str, float]:
    """The cache and draft figures among an answer's fields and headers."""
    found = {
        name: value
        for payload in reply.payloads
        for name, value in _leaves(payload)
        if not isinstance(value, str)
    }
    for header, text in reply.headers.items():
        hit = {"hit": 1.0, "true": 1.0, "miss": 0.0, "false": 0.0}.get(text.strip().lower())
        if (value := _number(text) if hit is None else hit) is not None:
            found[f"header {header}"] = value
    return {
        name: value for name, value in found.items() if _CACHE.search(name) or _DRAFT.search(name)
    }


def shown_on(page: Page) -> Figures:
    """The figures about requests on a status route, in JSON or Prometheus' text format."""
    if page.status != 200:
        return {}
    document = page.json()
    found: Figures = dict(_leaves(document))
    if document is None:
        found = {name + labels: value for name, labels, value in _SAMPLE.findall(page.text)}
    about = (_CACHE, _DRAFT, _ACTIVITY)
    return {name: v for name, v in found.items() if any(p.search(general(name)) for p in about)}


def changed(before: Figures, after: Figures) -> set[str]:
    return {general(name) for name, value in after.items() if before.get(name) != value}


def general(name: str) -> str:
    """A name without its list positions or labels, which may hold other people's data."""
    return _LISTED.sub("", name).lstrip(".")


def _leaves(node: Any, path: str = "", depth: int = 0) -> Iterator[tuple[str, float | str]]:
    if isinstance(node, str):
        yield path, node
    elif isinstance(node, int | float):
        if abs(node) < 1e300:  # neither NaN nor infinite, which a result cannot store
            yield path, float(node)
    elif isinstance(node, Mapping) and depth < _MAX_DEPTH:
        for key, child in node.items():
            yield from _leaves(child, f"{path}.{key}" if path else key, depth + 1)
    elif isinstance(node, list) and depth < _MAX_DEPTH:
        for index, child in enumerate(node):
            yield from _leaves(child, f"{path}[{index}]", depth + 1)


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d{1,15}(\.\d+)?", text.strip()) else None
