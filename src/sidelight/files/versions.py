"""The steps of opening any stored JSON file: parse it, check its version, validate its fields."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from sidelight.errors import SidelightError
from sidelight.files.disk import MIB, read_text

Model = TypeVar("Model", bound=BaseModel)


def read_json(path: Path, advice: str, *, limit_bytes: int = 64 * MIB) -> Any:
    try:
        return json.loads(read_text(path, limit_bytes=limit_bytes))
    except (ValueError, RecursionError) as error:
        raise SidelightError(f"{path}: not JSON ({error}); {advice}") from error


def refuse_newer(path: Path, label: str, version: object, newest: int) -> None:
    if isinstance(version, int) and version > newest:
        raise SidelightError(
            f"{path}: {label} {version} is newer than this release reads; upgrade Sidelight"
        )


def validated(model: type[Model], stored: object, where: object) -> Model:
    try:
        return model.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"]))
        raise SidelightError(f"{where}: {field}: {first['msg']}") from error
