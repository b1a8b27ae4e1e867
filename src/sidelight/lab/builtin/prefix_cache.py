"""Keys and values kept from earlier requests, so that a shared prefix is computed once."""

from collections.abc import Hashable, Sequence

from sidelight.lab.builtin.cached_model import Snapshot, common_prefix

_CAPACITY_TOKENS = 8192  # 380 MB for SmolLM2-135M


class PrefixCache:
    """Requests share a prefix only within one scope. The least recently stored entry goes first."""

    def __init__(self, capacity_tokens: int = _CAPACITY_TOKENS) -> None:
        self._capacity_tokens = capacity_tokens
        self._entries: list[tuple[Hashable, Snapshot]] = []

    def longest_prefix(self, scope: Hashable, prompt: Sequence[int]) -> Snapshot | None:
        """Never the whole prompt: its last token must be run to get the first logits."""
        candidates = [
            (common_prefix(entry.tokens, prompt[:-1]), entry)
            for owner, entry in self._entries
            if owner == scope
        ]
        length, best = max(candidates, key=lambda candidate: candidate[0], default=(0, None))
        return best.prefix(length) if best and length else None

    def store(self, scope: Hashable, snapshot: Snapshot) -> None:
        self._entries = [
            (owner, entry)
            for owner, entry in self._entries
            if owner != scope or entry.tokens != snapshot.tokens[: len(entry.tokens)]
        ]
        self._entries.append((scope, snapshot))
        while sum(len(entry.tokens) for _, entry in self._entries) > self._capacity_tokens:
            del self._entries[0]
