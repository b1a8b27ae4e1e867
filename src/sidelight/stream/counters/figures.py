"""Every figure in an answer or on a status route, at any depth and in headers."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sidelight.stream.client.endpoint import Page
from sidelight.stream.records import Reply

Figures = dict[str, float]
"""A word is kept as `NAME=WORD`, with the value 1. What is absent counts as 0."""

_CACHE = re.compile(r"cache", re.IGNORECASE)
_DRAFT = re.compile(r"draft|specul|(?<![a-z])spec(?![a-z])|accept(ed|ance)|rejected", re.IGNORECASE)
_LOAD = re.compile(r"kv_cache_usage|num_requests_(waiting|running)")
_SETTING = re.compile(
    r"(?<![a-z])(version|ttl|age|control|max|min|limit|enabled?|config|key|id|salt|retention"
    r"|block.size|cache.prompt|settings)(?![a-z])",
    re.IGNORECASE,
)
_ACTIVITY = re.compile(r"token|prompt|decode|task|predict|expires_at", re.IGNORECASE)
_GENERATED = {"logprobs", "context", "token_ids", "prompt_token_ids", "input", "arguments"}
_OF_THE_STREAM = ("sequence_number", "header date", "header content-length")
"""These follow from the events and bytes that a client sees anyway."""
_TEXT = {"content", "text", "delta", "response", "thinking", "reasoning", "reasoning_content"}
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*)(\{.*\})? +(\S+)", re.MULTILINE)
_PAIR = re.compile(r'([\w.;-]+)"? ?[=:] ?(\d{1,15}(?:\.\d+)?)(?![\w:.-])')
_LISTED = re.compile(r"\[\d+\]|\{.*\}|=.*")
_YES_OR_NO = {"hit": 1.0, "true": 1.0, "miss": 0.0, "false": 0.0}


def figures_in(reply: Reply) -> Figures:
    found: Figures = {}
    for payload in reply.payloads:
        for name, value in _leaves(payload):
            if not (isinstance(value, str) and name.rpartition(".")[2] in _TEXT):
                found |= _figure(name, value)
    for header, text in reply.headers.items():
        found |= _figure(f"header {header}", text)
        found |= {f"header {header} {name}": float(n) for name, n in _PAIR.findall(text[:2000])}
    return {name: value for name, value in found.items() if not name.startswith(_OF_THE_STREAM)}


def is_named(name: str) -> bool:
    """Whether the name alone says that it is a figure of the cache or of the drafter."""
    about = _CACHE.search(name) or _DRAFT.search(name)
    return bool(about) and "=" not in name and not _SETTING.search(name)


def named_in(figures: Figures) -> set[str]:
    """A count of 0 states nothing. A load of 0 states that nobody else is there."""
    return {n for n, value in figures.items() if (value and is_named(n)) or _LOAD.search(n)}


def is_hit_count(name: str) -> bool:
    about = is_named(name) and _CACHE.search(name) and not _LOAD.search(name)
    return bool(about) and not re.search("miss|creat|writ|uncached", name)


def shown_on(page: Page) -> dict[str, float | str]:
    """All that a status route shows, in JSON or in Prometheus' text format."""
    if page.status != 200:
        return {}
    if (document := page.json()) is not None:
        return dict(_leaves(document))
    return {name + labels: value for name, labels, value in _SAMPLE.findall(page.text)}


def is_about_requests(name: str) -> bool:
    return any(pattern.search(name) for pattern in (_CACHE, _DRAFT, _ACTIVITY))


def general(name: str) -> str:
    """A name without its list positions, labels or word, which may hold other people's data."""
    return _LISTED.sub("", name).lstrip(".")


def _figure(name: str, value: float | str) -> Figures:
    if not isinstance(value, str):
        return {name: value}
    word = value.strip().lower()
    if re.fullmatch(r"\d{1,15}(\.\d+)?", word):
        return {name: float(word)}
    if word in _YES_OR_NO:
        return {name: _YES_OR_NO[word]}
    return {f"{name}={re.sub(r'[0-9]', '', word) if len(word) <= 24 else ''}": 1.0}


def _leaves(document: Any) -> Iterator[tuple[str, float | str]]:
    waiting = [("", document)]
    while waiting:
        path, node = waiting.pop()
        if isinstance(node, str):
            yield path, node
        elif isinstance(node, int | float):
            if abs(node) < 1e300:  # neither NaN nor infinite, which a result cannot store
                yield path, float(node)
        elif isinstance(node, Mapping):
            kept = (key for key in node if key not in _GENERATED or "usage" in path)
            waiting += [(f"{path}.{key}" if path else key, node[key]) for key in kept]
        elif isinstance(node, list):
            waiting += [(f"{path}[{index}]", child) for index, child in enumerate(node)]
