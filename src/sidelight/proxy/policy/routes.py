"""Which requests may reach the upstream. Whatever is not named here is closed."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from sidelight.protocols import APIS
from sidelight.protocols.wire_json import Json

_MAX_FRAME_SCALE = 64
# No escapes, dot segments or empty segments: the upstream might read those as another route.
_PLAIN_PATH = re.compile(r"/|(?:/(?!\.\.?(?:/|$))[\w.:@+~-]+)+/?", re.ASCII)
_MODEL = re.compile(r"/v1/models/(.+)")


@dataclass(frozen=True)
class Route:
    name: str
    generates: bool = False
    """Shaped and isolated; any other route is forwarded as it is."""
    frame_scale: int = 1


MODELS, OPENED, PREFLIGHT = Route("models"), Route("opened"), Route("preflight")
_GENERATING = {
    api.path: Route(api.name, True, api.frame_scale) for api in APIS.values() if not api.at_root
}


class Routes:
    def __init__(self, base_path: str, opened: tuple[str, ...]) -> None:
        root = base_path.removesuffix("/v1")
        prefixes = {"", "/v1", root, f"{root}/v1"}
        self._generating = {p + path: r for p in prefixes for path, r in _GENERATING.items()}
        self._model_lists = {f"{prefix}/models" for prefix in prefixes}
        self._root, self._opened = root, opened

    def find(self, method: str, path: str) -> Route | None:
        """The route of a path exactly as it came, escapes included."""
        route = self._generating.get(path.removesuffix("/"))
        if route and method == "POST":
            return route
        if method == "OPTIONS" and (route or path in self._model_lists):
            return PREFLIGHT
        if method in ("GET", "HEAD") and self._is_model_list(path):
            return MODELS
        return OPENED if self.is_opened(path) else None

    def within_base(self, path: str) -> str:
        """A path as the engine itself knows it."""
        return path.removeprefix(self._root).removesuffix("/")

    def is_opened(self, path: str) -> bool:
        plain = _PLAIN_PATH.fullmatch(path) is not None
        return plain and any(fnmatchcase(path, pattern) for pattern in self._opened)

    def _is_model_list(self, path: str) -> bool:
        if path.removesuffix("/") in self._model_lists:
            return True
        unescaped = path.removeprefix(self._root).replace("%2F", "/")  # as in "owner%2Fname"
        return bool(_MODEL.fullmatch(unescaped) and _PLAIN_PATH.fullmatch(unescaped))


def frame_scale(route: Route, request: Json) -> int:
    """How many times the profile's frame this request needs. The answer has no say in it."""
    scale = route.frame_scale * max(1, _count(request.get("n")))
    logprobs = request.get("logprobs")
    alternatives = max(_count(value) for value in (logprobs, request.get("top_logprobs")))
    if alternatives or logprobs is True or (logprobs == 0 and logprobs is not False):
        scale *= 2 + alternatives
    return min(scale, _MAX_FRAME_SCALE)


def _count(value: object) -> int:
    return max(value, 0) if isinstance(value, int) and not isinstance(value, bool) else 0
