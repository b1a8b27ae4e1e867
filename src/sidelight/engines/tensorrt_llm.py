"""NVIDIA's TensorRT-LLM."""

from sidelight.engines._engine import MESSAGES_PATHS, Engine

ENGINE = Engine(
    name="tensorrt-llm",
    title="TensorRT-LLM",
    owned_by="tensorrt_llm",
    takes_salt=True,
    unsafe_paths=MESSAGES_PATHS,
)
