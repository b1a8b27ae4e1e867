"""The versioned JSON files of an index."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from sidelight.errors import SidelightError
from sidelight.files.disk import write_atomic
from sidelight.files.versions import read_json, refuse_newer, validated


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
