"""The two errors that can end a request: the proxy refuses it, or the upstream fails."""


class Refusal(Exception):
    """An error response that the proxy sends itself, immediately and without shaping."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message


class UpstreamError(Exception):
    def __init__(self, code: str, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.code, self.status = code, status or (504 if code == "upstream_timeout" else 502)


def out_of_files() -> Refusal:
    return Refusal(
        503,
        "out_of_files",
        "the proxy has no file descriptor left; try again, or ask the operator to raise its "
        "limit on open files",
    )
