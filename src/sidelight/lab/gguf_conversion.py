"""Convert SmolLM2 and its fine-tunes to GGUF. After a change, raise `CONVERSION_VERSION`."""

import json
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from sidelight.errors import SidelightError
from sidelight.files.models import load_pretrained
from sidelight.terminal import note

_QUANTISATION_BLOCK = 32


def convert(name: str, target: Path) -> None:
    config = load_pretrained("AutoConfig", name)
    if not _is_like_smollm2(config):
        raise SidelightError(
            f'only SmolLM2 and its fine-tunes can be converted, not "{name}": '
            "give a .gguf file, or use --engine builtin"
        )
    note(f"Converting {name} to GGUF, for this first use only")
    writer = gguf.GGUFWriter(target, "llama")
    try:
        _add_shape(writer, config)
        _add_tokenizer(writer, load_pretrained("AutoTokenizer", name))
        _add_weights(writer, load_pretrained("AutoModelForCausalLM", name))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _is_like_smollm2(config: Any) -> bool:
    # GGUF names its pre-tokenizer rather than describing it, so other vocabularies would load
    # and then split text wrongly.
    return bool(
        config.model_type == "llama"
        and config.vocab_size == 49152
        and config.rope_parameters["rope_type"] == "default"
        and config.hidden_size % _QUANTISATION_BLOCK == 0
        and config.intermediate_size % _QUANTISATION_BLOCK == 0
    )


def _add_shape(writer: Any, config: Any) -> None:
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    control = {token["id"] for token in described["added_tokens"] if token["special"]}
    ids = range(len(tokenizer))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
    writer.add_token_types([TokenType.CONTROL if i in control else TokenType.NORMAL for i in ids])
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _add_weights(writer: Any, model: Any) -> None:
    eight_bit = gguf.GGMLQuantizationType.Q8_0
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        weights = parameter.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:
            # transformers rotates the two halves of a head; llama.cpp rotates neighbouring rows.
            halves = weights.reshape(-1, 2, model.config.head_dim // 2, *weights.shape[1:])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        renamed = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if weights.ndim == 2:
            writer.add_tensor(renamed, gguf.quantize(weights, eight_bit), raw_dtype=eight_bit)
        else:
            writer.add_tensor(renamed, weights)
