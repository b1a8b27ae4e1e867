"""What a wire API's file states: how to ask, and how to read what comes back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sidelight.protocols.wire_json import Json

Kind = Literal["text", "reasoning", "tool calls"]
Said = Iterator[tuple[Kind, object]]
"""Where generated text may lie in one event or whole answer. What is not a string is dropped."""


class Ask(NamedTuple):
    prompt: str
    max_tokens: int


@dataclass(frozen=True, kw_only=True)
class Api:
    name: str
    path: str
    request: Callable[[Ask], Json]
    said: Callable[[Json], Said]
    """Yields nothing for another API's payload, as do the other readers."""
    finish_reason: Callable[[Json], object]

    frame_scale: int = 1
    """Events that the proxy does not merge need larger frames to keep up."""
    type_prefixes: tuple[str, ...] = ()
    """Of the `type` of its events, if they have one."""
    preamble_types: tuple[str, ...] = ()
    """Sent before the model has produced anything."""
    closing_types: tuple[str, ...] = ()
    """A client may hang up on seeing one."""
    final_types: tuple[str, ...] = ()


def objects(listed: Any) -> list[Json]:
    """The objects in a list, whatever a server has put in the list's place."""
    return [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []


def inside(node: Any, *keys: str) -> Any:
    for key in keys:
        node = node.get(key) if isinstance(node, dict) else None
    return node
