"""Models of the transformers library."""

import copy
import io

import pytest
import torch
from torch import nn

from sidelight.errors import SidelightError
from sidelight.gemm import harden
from testbed.model_families import STOCK, error, inputs_for, operations, stock, trained

ENVELOPE = 80, 4, 4, 160  # width, depth, heads, feed-forward
MEMBERS = (32, 1, 2, 48), (48, 3, 4, 100), (40, 2, 4, 160)
MARGINS = {torch.float32: 1e-4, torch.bfloat16: 0.1}


@pytest.mark.parametrize("dtype", MARGINS, ids=str)
@pytest.mark.parametrize("family", STOCK)
@pytest.mark.heavy
def test_members_run_alike_and_answer_as_before_also_once_saved(family, dtype, tmp_path):
    public = STOCK[family](*ENVELOPE).to(dtype).eval()
    args, kwargs = inputs_for(family, dtype)
    in_memory = []
    for at, sizes in enumerate(MEMBERS):
        model = trained(STOCK[family](*sizes)).to(dtype)
        expected = model(*args, **kwargs, output_hidden_states=True)
        assert harden(model, like=public) is model
        assert error(model(*args, **kwargs, output_hidden_states=True), expected) < MARGINS[dtype]
        in_memory.append(operations(model, *args, **kwargs))
        model.save_pretrained(tmp_path / str(at))
        loaded = type(model).from_pretrained(tmp_path / str(at))
        assert error(loaded(*args, **kwargs).logits, expected.logits) < MARGINS[dtype]
        assert {x.dtype for x in loaded.parameters()} == {dtype}
        shapes = [(name, [x[0] for x in xs]) for name, xs in operations(loaded, *args, **kwargs)]
        if not at:
            first = shapes
        assert shapes == first
    assert in_memory[0] == in_memory[1] == in_memory[2]


KIN = [
    ("llama", "LlamaForSequenceClassification", {"attention_bias": True, "mlp_bias": True}),
    ("llama", "LlamaModel", {}),
    ("mistral", "MistralForCausalLM", {"num_key_value_heads": 1, "sliding_window": 4}),
    ("qwen2", "Qwen2ForCausalLM", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    ("qwen3", "Qwen3ForCausalLM", {"num_key_value_heads": 2, "head_dim": 18, "rms_norm_eps": 0.1}),
    ("phi3", "Phi3ForCausalLM", {"num_key_value_heads": 2}),
    ("granite", "GraniteForCausalLM", {"num_key_value_heads": 2, "logits_scaling": 4.0}),
    ("smollm3", "SmolLM3ForCausalLM", {"num_key_value_heads": 2, "no_rope_layer_interval": 2}),
    ("gemma", "GemmaForCausalLM", {"num_key_value_heads": 1, "head_dim": 16}),
    ("gemma2", "Gemma2ForCausalLM", {"num_key_value_heads": 2, "head_dim": 16}),
    ("gemma3_text", "Gemma3ForCausalLM", {"num_key_value_heads": 1, "head_dim": 16}),
    ("gpt2", "GPT2Model", {"scale_attn_by_inverse_layer_idx": True}),
    ("bert", "BertModel", {}),
    ("bert", "BertForMaskedLM", {}),
    ("bert", "BertForQuestionAnswering", {"hidden_act": "relu"}),
    ("roberta", "RobertaForMaskedLM", {"layer_norm_eps": 1e-5}),
    ("xlm-roberta", "XLMRobertaForSequenceClassification", {}),
    ("distilbert", "DistilBertForMaskedLM", {}),
    ("distilbert", "DistilBertForSequenceClassification", {}),
    ("t5", "T5EncoderModel", {"d_kv": 8, "d_ff": 50, "feed_forward_proj": "gated-gelu"}),
]


@pytest.mark.parametrize(("kind", "head", "options"), KIN, ids=[head for _, head, _ in KIN])
def test_the_default_ladder_keeps_the_outputs_of_each_class(kind, head, options, tmp_path):
    model = trained(stock(kind, head, 44, 3, 2, 90, **options))
    model.set_attn_implementation("eager")
    args, kwargs = inputs_for("text")
    kwargs |= {"output_hidden_states": True, "output_attentions": True}
    expected = model(*args, **kwargs)
    harden(model)
    assert model.config.hidden_size > 44
    assert model.config.num_hidden_layers > 3
    assert error(model(*args, **kwargs), expected) < 1e-4
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="eager")(*args, **kwargs)[0]
    size = expected[0].shape[-1]
    assert error(loaded[..., :size], expected[0]) < 1e-4
    assert loaded[..., size:].abs().sum() < 1e-9


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "whisper"])
def test_generation_is_unchanged_and_runs_alike_for_all_members(family):
    public, (args, _) = STOCK[family](*ENVELOPE), inputs_for(family)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "num_beams": 1}
    ran = []
    for sizes in MEMBERS[:2]:
        model = trained(STOCK[family](*sizes))
        expected = model.generate(*args, **options)
        assert torch.equal(harden(model, like=public).generate(*args, **options), expected)
        ran.append(operations(model.generate, *args, **options))
    assert ran[0] == ran[1]


def test_the_parts_of_a_model_still_take_and_give_its_real_width():
    model, ((ids,), given) = trained(STOCK["t5"](*MEMBERS[1])), inputs_for("t5")

    def calls(model):
        encoded = model.get_encoder()(ids)
        embeddings = model.get_input_embeddings()(ids)
        from_encoded = model(encoder_outputs=encoded, **given).logits
        return encoded, embeddings, from_encoded, model(inputs_embeds=embeddings, **given).logits

    expected = calls(model)
    assert error(calls(harden(model)), expected) < 1e-4
    model = trained(STOCK["llama"](*MEMBERS[1]))
    expected = model(ids, return_dict=False)[0]
    assert error(harden(model).lm_head(model.model(ids, return_dict=False)[0]), expected) < 1e-4


def test_groups_of_heads_are_split_to_fit_the_envelopes():
    model = trained(STOCK["llama"](48, 1, 6, 64, num_key_value_heads=2))
    args, kwargs = inputs_for("llama")
    expected = model(*args, **kwargs)
    harden(model, like=STOCK["llama"](160, 2, 8, 64, num_key_value_heads=4))
    assert error(model(*args, **kwargs), expected) < 1e-4


def test_a_plain_shortcut_becomes_the_envelopes_convolution():
    model = trained(STOCK["resnet"](16, 1, 0, 24, embedding_size=16, layer_type="basic"))
    public, (args, _) = (
        STOCK["resnet"](40, 2, 0, 64, layer_type="basic").eval(),
        inputs_for("resnet"),
    )
    expected = model(*args)
    assert error(harden(model, like=public)(*args), expected) < 1e-4
    assert operations(model, *args) == operations(public, *args)


def test_a_padded_model_is_copied_and_pickled_whole_and_padded_only_once():
    model, (args, _) = trained(stock("bert", "BertModel", *MEMBERS[1])), inputs_for("bert")
    expected, file = model(*args), io.BytesIO()
    weights = harden(model).state_dict(keep_vars=True)
    assert all(x is weights[name] for name, x in harden(model).state_dict(keep_vars=True).items())
    assert model(*args).last_hidden_state.is_contiguous()
    torch.save(model, file)
    copies = torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(model)
    model.embeddings.LayerNorm.weight.zero_()
    assert all(error(each(*args), expected) < 1e-4 for each in copies)


class Scorer(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.encoder, self.head = stock("bert", "BertModel", *MEMBERS[1]), nn.Linear(48, outputs)

    def forward(self, ids):
        return self.head(self.encoder(ids).last_hidden_state.mean(1))


def test_a_model_inside_the_users_own_module_is_padded_with_its_head():
    model, (args, _) = trained(Scorer(3)), inputs_for("bert")
    expected = model(*args)
    assert error(harden(model)(*args), expected) < 1e-4
    assert not any(48 in weights.shape for weights in model.parameters())


class Rescaling(Scorer):
    def forward(self, ids):
        return super().forward(ids) / self.encoder.config.hidden_size


def hooked():
    model = STOCK["gpt2"](*MEMBERS[0])
    model.transformer.h[0].register_forward_hook(lambda *_: None)
    return model, None


def adapted():
    model = STOCK["llama"](*MEMBERS[0])
    model.model.layers[0].mlp.up_proj = nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 48))
    return model, None


REFUSED = {
    '"transformer.h.0" .*hook': hooked,
    '"model.layers.0.mlp.up_proj"': adapted,
    "outputs are off by": lambda: (Rescaling(3), None),
    '"head"': lambda: (Scorer(48), None),
    '"layers.0" .*no rules for olmo': lambda: (stock("olmo", "OlmoModel", *MEMBERS[0]), None),
    "intermediate_size is 160": lambda: (STOCK["vit"](*MEMBERS[2]), STOCK["vit"](80, 4, 4, 100)),
    "has to be a gpt2": lambda: (STOCK["gpt2"](*MEMBERS[0]), STOCK["llama"](*ENVELOPE)),
    '"encoder.conv2"': lambda: (STOCK["whisper"](48, 4, 4, 64), STOCK["whisper"](*ENVELOPE)),
    "output.LayerNorm": lambda: (STOCK["bert"](48, 1, 4, 160), STOCK["bert"](*ENVELOPE)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_padded_is_refused_and_left_alone(message):
    model, like = REFUSED[message]()
    before = copy.deepcopy(model.state_dict()), repr(model)
    with pytest.raises(SidelightError, match=message):
        harden(model, like=like)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert repr(model) == before[1]


def test_a_wrong_rule_is_caught_by_the_comparison_with_the_original(monkeypatch):
    monkeypatch.setattr("sidelight.gemm.envelope.families.stream.Stream.shrink", 1.0)
    with pytest.raises(SidelightError, match="outputs are off by"):
        harden(trained(STOCK["llama"](*MEMBERS[1])))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_layers_with_numbers_of_two_digits_are_padded(kind):
    model = trained(STOCK[kind](44, 12, 2, 90))
    args, kwargs = inputs_for("text")
    expected = model(*args, **kwargs)[0]
    assert error(harden(model)(*args, **kwargs)[0], expected) < 1e-4
