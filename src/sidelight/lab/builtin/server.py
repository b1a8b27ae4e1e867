"""The builtin engine's process. `process.serve` starts it; the settings come by environment."""

import gc
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import uvicorn

from sidelight.errors import SidelightError
from sidelight.files.models import load_causal
from sidelight.lab.builtin.engine import Engine
from sidelight.lab.builtin.packed_linear import pack_linear_layers
from sidelight.lab.builtin.request_body import RequestBody
from sidelight.lab.builtin.routes import application
from sidelight.lab.settings import LabSettings
from sidelight.startup import collect_rarely

_MAX_CONNECTIONS = 128  # each answer in progress holds its own key-value cache


def _load(name: str) -> tuple[Any, Any]:
    model, tokenizer = load_causal(name)
    pack_linear_layers(model)
    return model, tokenizer


def _warm_engine(settings: LabSettings) -> Engine:
    torch.set_num_threads(settings.threads)
    draft_model = _load(settings.draft_name)[0] if settings.speculation == "draft" else None
    engine = Engine(settings, *_load(settings.target_name), draft_model)
    # The first pass pays for kernel compilation, which no client's measurement should.
    hello = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    warm_up = RequestBody.model_validate(hello | {"cache_prompt": False})
    list(engine.answer(warm_up, "", chat=True)[1])
    return engine


def main() -> None:
    collect_rarely()
    settings = LabSettings(**json.loads(os.environ.pop("SIDELIGHT_LAB_SETTINGS")))
    worker = ThreadPoolExecutor(1)
    try:
        engine = worker.submit(_warm_engine, settings).result()
    except SidelightError as error:
        sys.exit(str(error))
    # A full collection over transformers' objects would pause a stream for several tokens.
    gc.freeze()
    uvicorn.run(
        application(engine, settings.api_keys, worker),
        host=sys.argv[1],
        port=int(sys.argv[2]),
        log_level="error",
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_graceful_shutdown=1,
    )


if __name__ == "__main__":
    main()
