"""The steps of opening any stored JSON file: parse it, check its version, validate its fields."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from sidelight.errors import SidelightError
from sidelight.files.disk import MIB, read_text, write_atomic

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


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Stored(Record):
    KIND: ClassVar[str]
    version: int = 1

    @classmethod
    def load(cls, path: Path) -> Self:
        damaged = f"the {cls.KIND} is damaged"
        stored = read_json(path, damaged)
        version = stored.get("version") if isinstance(stored, dict) else None
        if not isinstance(version, int):
            raise SidelightError(f'{path}: not a Sidelight {cls.KIND}: it has no "version" number')
        refuse_newer(path, f"{cls.KIND} version", version, cls.model_fields["version"].default)
        return validated(cls, stored, f"{path}: {damaged}")

    def save(self, path: Path) -> None:
        write_atomic(path, self.model_dump_json(indent=1) + "\n")
