"""The fields of a chat or completions request that the builtin engine acts on."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

MAX_BODY_BYTES = 1 << 18
_MAX_GRAMMAR_CHARACTERS = 1 << 14
# Ignoring one of these would give an answer that looks right and is not what was asked for.
_UNSUPPORTED = ("tools", "functions", "logprobs", "echo", "suffix", "logit_bias", "json_schema")


class _TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: str
    content: str | list[_TextPart]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


class _StreamOptions(BaseModel):
    include_usage: bool = False


class RequestBody(BaseModel):
    messages: list[Message] = []
    prompt: str = ""
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=256)]] = Field(default=[], max_length=16)
    n: Literal[1] = 1
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    ignore_eos: bool = False
    grammar: str = Field(default="", max_length=_MAX_GRAMMAR_CHARACTERS)
    cache_salt: str = ""
    cache_prompt: bool = True
    draft_cap: int | None = Field(default=None, ge=0, alias="speculative.n_max")

    @model_validator(mode="before")
    @classmethod
    def _supported_and_not_null(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        asked = [name for name in _UNSUPPORTED if fields.get(name)]
        if fields.get("response_format") not in (None, {"type": "text"}):
            asked.append("response_format")
        if asked:
            raise ValueError(f"this engine does not support {', '.join(asked)}")
        return {name: value for name, value in fields.items() if value is not None}

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop
