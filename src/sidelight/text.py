"""Text made fit to show to a person."""


def printable(text: str) -> str:
    """One line of text that a server or a file may have supplied.

    Terminal escapes, marks that hide or reorder text, and what neither UTF-8 nor XML can hold
    each become a space.
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def encodable(text: str) -> str:
    """File names and JSON may hold half of a surrogate pair, which no result could store."""
    return text.encode(errors="backslashreplace").decode()
