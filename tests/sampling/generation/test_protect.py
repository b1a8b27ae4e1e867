import copy
import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

from sidelight.files.models import DEFAULT_MODEL, load_causal
from sidelight.sampling import ConstantTimeTopP, protect
from sidelight.sampling.generation.draw import Draw, Truncation
from tests.sampling.generation.conftest import DEVICE, VOCABULARY, operations_of, tiny_model
from tests.sampling.reference import assert_follows, nucleus

LEAKY = {"argmax", "sort", "topk", "multinomial", "gather", "scatter", "scatter_"}
LEAKY |= {"embedding"} if DEVICE == "cpu" else set()
OWN = {"do_sample": True, "temperature": 1.4, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.3}
SCORED = {"output_scores": True, "return_dict_in_generate": True}


def run(model, prompt, tokens=12, **options):
    options = {"attention_mask": (prompt != 0).long(), "min_new_tokens": tokens} | options
    return model.generate(prompt, max_new_tokens=tokens, **options)


@pytest.mark.parametrize(
    ("own", "call"),
    [
        (OWN, {}),
        (OWN, {"top_k": 0, "top_p": 1.0, "min_p": 0.1, "renormalize_logits": True}),
        ({}, {"do_sample": True}),  # transformers' default is top-k 50
        (
            {"do_sample": True, "temperature": 2.0},
            {
                "logits_processor": [
                    transformers.TopPLogitsWarper(0.7),
                    lambda _, scores: scores * 2,
                ]
            },
        ),
    ],
)
def test_draws_and_scores_follow_the_models_settings_and_the_calls(prompt, own, call):
    expected = run(tiny_model(**own), prompt, 1, **call, **SCORED).scores[0][0]
    model = protect(tiny_model(**own))
    assert torch.allclose(run(model, prompt, 1, **call, **SCORED).scores[0][0], expected, atol=1e-5)
    tokens = run(model, prompt.expand(4000, -1), 1, **call)[:, -1]
    assert_follows(tokens.cpu().numpy(), expected.double().softmax(-1).cpu().numpy())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.4, "no_repeat_ngram_size": 2},
        {"repetition_penalty": 0.2, "no_repeat_ngram_size": 1, "use_cache": False},
        {"bad_words_ids": [[6, 9]], "suppress_tokens": [3], "forced_eos_token_id": 1},
    ],
    ids=str,
)
def test_greedy_text_and_scores_are_the_same_in_a_padded_batch(options):
    prompts = torch.tensor([[5, 6, 7, 5, 6], [0, 0, 9, 299, 9]], device=DEVICE)
    plain = run(tiny_model(), prompts, **options, **SCORED)
    ours = run(protect(tiny_model()), prompts, **options, **SCORED)
    assert torch.equal(ours.sequences, plain.sequences)
    assert {type(scores) for scores in ours.scores} == {torch.Tensor}
    assert torch.allclose(torch.stack(ours.scores), torch.stack(plain.scores), atol=1e-5)


@pytest.mark.parametrize("own", [OWN | {"no_repeat_ngram_size": 2, "repetition_penalty": 1.0}, {}])
def test_no_step_searches_or_addresses_by_the_token(prompt, own):
    protected = protect(tiny_model(**own))
    assert not LEAKY & operations_of(lambda: run(protected, prompt))
    assert LEAKY & operations_of(lambda: run(tiny_model(**own), prompt))


def test_torchs_seed_repeats_a_text_and_greedy_decoding_uses_none_of_it(prompt):
    model, texts = protect(tiny_model(**OWN)), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        if texts:
            run(model, prompt, 2, do_sample=False)
        texts.append(run(model, prompt).tolist())
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize(
    "options",
    [{"prompt_lookup_num_tokens": 3}, {"assistant_early_exit": 1}, {"assistant_model": 1}],
)
@pytest.mark.heavy
def test_assisted_greedy_text_is_the_same(prompt, options):
    if "assistant_model" in options:
        options = {"assistant_model": tiny_model(seed=1, assistant_confidence_threshold=0.01)}
    model = protect(tiny_model(repetition_penalty=0.5))
    expected = run(tiny_model(repetition_penalty=0.5), prompt)
    assert torch.equal(run(model, prompt, **options), expected)
    assert (
        not {"embedding", "multinomial"}
        & LEAKY
        & operations_of(lambda: run(model, prompt, **options))
    )


def test_a_perfect_assistants_sampled_drafts_are_all_accepted(prompt):
    model = protect(tiny_model(**OWN))
    assistant = tiny_model(assistant_confidence_threshold=0, num_assistant_tokens=5)
    model.register_forward_hook(passes := Mock(return_value=None))
    run(model, prompt, 24, assistant_model=assistant)
    assert passes.call_count == 4


def test_a_poor_assistant_does_not_change_the_sampled_text(prompt):
    model, texts = protect(tiny_model(**OWN)), []
    for assistant in (tiny_model(), tiny_model(seed=1, assistant_confidence_threshold=0.05)):
        torch.manual_seed(0)
        texts.append(run(model, prompt, 20, assistant_model=assistant).tolist())
    assert texts[0] == texts[1]


def test_draws_that_share_randomness_with_an_assistant_follow_the_settings():
    row = np.random.default_rng(0).normal(size=300).astype(np.float32)
    draw = Draw(Truncation(0.8, 40, 0.9), samples=True)
    torch.manual_seed(0)
    draw.share_randomness()
    scores = draw(torch.zeros(1, 3), torch.from_numpy(row).to(DEVICE).expand(5000, -1))
    assert_follows(scores.argmax(-1).cpu().numpy(), nucleus(row, 0.9, 0.8, 40))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"num_beams": 2, "do_sample": True}, "beam sample"),
        ({"cache_implementation": "paged"}, "continuous batching"),
        ({"do_sample": True, "typical_p": 0.5}, "Pass typical_p=None"),
        ({"watermarking_config": {"bias": 2.5}}, "watermarking_config"),
        ({"prefix_allowed_tokens_fn": lambda *_: [1]}, "prefix_allowed_tokens_fn"),
        ({"custom_generate": lambda *_, **__: None}, "custom_generate"),
        ({"penalty_alpha": 0.5, "top_k": 4, "trust_remote_code": True}, "contrastive"),
        ({"logits_processor": [ConstantTimeTopP(0.9)]}, "needs no ConstantTimeTopP"),
    ],
)
def test_what_cannot_be_protected_raises_before_the_model_runs(prompt, options, reason):
    model = protect(tiny_model())
    model.register_forward_hook(passes := Mock(return_value=None))
    with pytest.raises(ValueError, match=reason):
        run(model, prompt, **options)
    assert not passes.called


def test_a_model_with_a_loop_of_its_own_or_none_is_refused():
    model = tiny_model()
    model.__class__ = type("Own", (type(model),), {"_sample": lambda *_: None})
    with pytest.raises(ValueError, match="Own's own decoding loop"):
        protect(model)
    with pytest.raises(TypeError, match="not a Linear"):
        protect(torch.nn.Linear(1, 1))


def test_a_generate_that_never_reaches_the_stock_loop_is_stopped_before_its_logits(prompt):
    model, drawn = tiny_model(), []
    own = {"generate": lambda self, ids, **_: drawn.append(self(ids).logits.argmax(-1))}
    model.__class__ = type("Own", (type(model),), own)
    with pytest.raises(ValueError, match="outside decoding loop"):
        run(protect(model), prompt)
    assert not drawn


@pytest.mark.parametrize("settings", [{"top_k": 20}, {"top_k": 0, "top_p": 0.6}], ids=str)
def test_ties_of_16_bit_logits_are_kept_as_transformers_keeps_them(prompt, settings):
    options = settings | {"do_sample": True, "logits_processor": [lambda _, scores: scores.round()]}
    expected = run(tiny_model(), prompt, 1, **options, **SCORED).scores[0][0]
    model = protect(tiny_model())
    assert torch.equal(run(model, prompt, 1, **options, **SCORED).scores[0][0], expected)
    tokens = run(model, prompt.expand(3000, -1), 1, **options)[:, -1]
    assert_follows(tokens.cpu().numpy(), expected.double().softmax(-1).cpu().numpy())


def test_a_protected_table_compiles_into_one_graph_that_scans(prompt):
    table = protect(tiny_model()).get_input_embeddings()
    compiled = torch.compile(lambda ids: table(ids), fullgraph=True, backend="eager")
    assert torch.equal(compiled(prompt), table.weight[prompt])
    assert not LEAKY & operations_of(lambda: compiled(prompt))


def test_logits_that_are_no_distribution_raise(prompt):
    with pytest.raises(ValueError, match="finite"):
        run(protect(tiny_model()), prompt, 2, logits_processor=[lambda _, scores: scores * np.nan])


def test_copies_stay_protected_and_saved_weights_are_plain(prompt, tmp_path):
    model = protect(protect(tiny_model()))
    expected = run(model, prompt)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.register_forward_hook(passes := Mock(return_value=None))
        assert torch.equal(run(twin, prompt), expected)
        assert passes.called
        assert not LEAKY & operations_of(lambda twin=twin: run(twin, prompt))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    assert torch.equal(run(loaded, prompt), expected)


def test_a_table_that_was_replaced_after_protect_is_scanned_too(prompt):
    model = protect(tiny_model())
    model.set_input_embeddings(torch.nn.Embedding(VOCABULARY, 24, device=DEVICE))
    assert not LEAKY & operations_of(lambda: run(model, prompt))


def test_an_encoder_decoder_gives_the_same_text(prompt):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval().to(DEVICE)
    expected = run(model, prompt, repetition_penalty=2.0)
    assert torch.equal(run(protect(model), prompt, repetition_penalty=2.0), expected)


@pytest.mark.models
def test_a_pipeline_with_stop_strings_gives_the_same_text():
    model, tokenizer = load_causal(DEFAULT_MODEL)
    pipeline = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
    options = {
        "do_sample": False,
        "max_new_tokens": 8,
        "stop_strings": [" of"],
        "tokenizer": tokenizer,
    }
    expected = pipeline("The sea is one", **options)
    assert expected[0]["generated_text"].endswith(" of")
    protect(model)
    assert pipeline("The sea is one", **options) == expected
    sampled = operations_of(lambda: pipeline("The sea", **options | {"do_sample": True}))
    assert LEAKY & sampled <= {"embedding"}  # of the positions
