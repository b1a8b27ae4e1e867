"""Child process: loads the audited torch model and answers a few queries with it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sidelight.errors import SidelightError
from sidelight.files.models import load_named, load_pretrained
from sidelight.gemm.hardening.wrapper import harden, hardening_of, unhardened
from sidelight.gemm.workloads.query_times import keep_memory, timed_rounds
from sidelight.gemm.workloads.torch_truth import RecordingMode

DEFAULT_TOKENS = 128


def run(job: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    models = [_serve(name, factory, job) for name, factory in job["models"]]
    return {"models": models, "cuda": torch.cuda.is_initialized()}


def _serve(name: str, factory: bool, job: dict[str, Any]) -> dict[str, Any]:
    model, example, extra = (from_factory if factory else from_config)(name, job["input"])
    model.eval()
    if job["harden"]:
        harden(model, budget=job["budget"], pause_ms=job["pause_ms"])
    hardening, query = hardening_of(model), [lambda: model(example, **extra)]
    with torch.no_grad():
        # Torch's settings are its own or the factory's here: only such passes earn a verdict.
        [passes] = [as_served] = timed_rounds(
            query, *(job["hardened_passes"] if hardening else (1, 0))
        )
        with _through_blas():
            with unhardened(), RecordingMode(example, model) as mode:
                output = model(example, **extra)
            mode.alive.clear()
            if not hardening:
                keep_memory()
                [passes] = timed_rounds(query, *job["passes"])
    answer = next((leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor)), None)
    public_input = _public(example)
    return {
        "passes": passes,
        "as_served": as_served[0],
        "input": public_input,
        "outputs": None if answer is None else answer.shape[1 if answer.dim() == 4 else -1],
        "hardening": hardening
        and [hardening.tile_for([example], extra), hardening.budget, hardening.pause_ms],
        "unaccounted": mode.unaccounted(),
        "truth": mode.recorder.truth(public_input),
    }


@contextmanager
def _through_blas() -> Iterator[None]:
    """The observer's best case: no oneDNN, NNPACK or fused attention, which cannot be traced."""
    backends = torch.backends
    with ExitStack() as restore:
        restore.callback(setattr, backends.mkldnn, "enabled", backends.mkldnn.enabled)
        restore.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        restore.enter_context(backends.nnpack.flags(False))
        backends.mkldnn.enabled = False  # type: ignore[assignment]
        backends.mha.set_fastpath_enabled(False)
        yield


def _public(example: torch.Tensor) -> list[int]:
    """The input as `--input` would give it."""
    if example.dim() == 4:
        return list(example.shape[1:])
    if example.is_floating_point() and example.dim() <= 2:
        return [1, *example.shape][-2:]
    return [example.shape[min(1, example.dim() - 1)]]


def _example(shape: list[int]) -> torch.Tensor:
    if len(shape) == 1:
        return torch.ones(1, shape[0], dtype=torch.long)
    return torch.randn([1, *shape] if len(shape) == 3 else shape)


def from_factory(name: str, shape: list[int] | None) -> tuple[Any, torch.Tensor, dict[str, Any]]:
    """The model, an input for it, and the other arguments that it needs."""
    made = load_named(name)()
    model, example = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, torch.nn.Module):
        raise SidelightError(f'"{name}" returned {type(model).__name__}, not a torch.nn.Module')
    if shape or not isinstance(example, torch.Tensor):
        example = _example(shape or _usual_input(model, name))
    return model, example, {}


def _usual_input(model: Any, name: str) -> list[int]:
    """What a transformers model says it takes, or else what the first layer suggests."""
    first = next((part for part in model.modules() if list(part.parameters(recurse=False))), None)
    takes = getattr(model, "main_input_name", None)
    if takes == "pixel_values":
        side = getattr(model.config, "image_size", 224)
        sides = [side, side] if isinstance(side, int) else side
        return [getattr(model.config, "num_channels", 3), *sides]
    if takes == "input_ids":
        return [min(DEFAULT_TOKENS, getattr(model.config, "max_position_embeddings", 1 << 30))]
    if takes is None and isinstance(first, torch.nn.Conv2d):
        return [first.in_channels, 224, 224]
    if takes is None and isinstance(first, torch.nn.Linear):
        return [DEFAULT_TOKENS, first.in_features]
    if takes is None and isinstance(first, torch.nn.Embedding):
        return [DEFAULT_TOKENS]
    raise SidelightError(
        f'cannot tell what input "{name}" takes: give --input, or a factory that returns '
        "(model, example_input)"
    )


def from_config(name: str, shape: list[int] | None) -> tuple[Any, torch.Tensor, dict[str, Any]]:
    """Shapes do not depend on the weights, so none are downloaded or unpickled."""
    config = load_pretrained("AutoConfig", name)
    import transformers

    named = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    known = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    build = named if named and known else transformers.AutoModel.from_config
    model = build(config).float()
    example = _example(shape or _usual_input(model, name))
    if getattr(config, "is_encoder_decoder", False) and not example.is_floating_point():
        return model, example, {"decoder_input_ids": example}
    return model, example, {}
