import pytest

from sidelight.lab import speculative_generate

torch = pytest.importorskip("torch")

PROMPT = [5, 6, 7, 8, 5, 6, 7]


def reference(model, count=24):
    ids = model.generate(torch.tensor([PROMPT]), max_new_tokens=count, do_sample=False)
    return ids[0, len(PROMPT) :].tolist()


def work(model, draft_model, **options):
    """What each forward pass of either model was given, and when each token came out."""
    log = []
    hooks = [
        each.register_forward_pre_hook(lambda _, args, name=name: log.append((name, args[0].shape)))
        for name, each in (("target", model), ("draft", draft_model))
    ]
    for _ in speculative_generate(
        model, PROMPT, max_new_tokens=12, draft_model=draft_model, **options
    ):
        log.append("token")
    for hook in hooks:
        hook.remove()
    return log


@pytest.mark.parametrize("options", [{}, {"constant_time": True}, {"dummy_jobs": 0.5}])
@pytest.mark.parametrize("blur", [None, 0.0, 0.05])
def test_greedy_output_equals_transformers(tiny_model, blur, options):
    model, draft_model = tiny_model(), None if blur is None else tiny_model(blur=blur)
    tokens = speculative_generate(
        model, PROMPT, max_new_tokens=24, draft_model=draft_model, **options
    )
    assert list(tokens) == reference(model)


@pytest.mark.parametrize("constant_time", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {}),
        ("gpt_neox", {"intermediate_size": 64}),
        ("mistral", {"intermediate_size": 64, "num_key_value_heads": 1, "sliding_window": 6}),
    ],
)
def test_it_works_with_other_architectures(kind, options, constant_time):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    shape = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, initializer_range=0.3, **shape, **options)
    model = AutoModelForCausalLM.from_config(config).eval()
    tokens = speculative_generate(
        model, torch.tensor(PROMPT), max_new_tokens=24, constant_time=constant_time
    )
    assert list(tokens) == reference(model)


@pytest.mark.parametrize("constant_time", [True, False])
def test_only_constant_time_works_alike_for_a_good_and_a_bad_draft_model(tiny_model, constant_time):
    good, bad = (work(tiny_model(), tiny_model(s), constant_time=constant_time) for s in (0, 1))
    assert (good == bad) is constant_time


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "non-empty"),
        (torch.tensor([PROMPT]), {}, "not a batch"),
        (PROMPT, {"draft_window": -1}, "negative"),
        (PROMPT, {"dummy_jobs": 2}, "from 0 to 1"),
    ],
)
def test_misuse_raises_at_the_call(tiny_model, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        speculative_generate(tiny_model(), prompt, max_new_tokens=4, **options)


def test_a_draft_model_must_share_the_vocabulary(tiny_model):
    with pytest.raises(ValueError, match="same vocabulary"):
        speculative_generate(
            tiny_model(), PROMPT, max_new_tokens=4, draft_model=tiny_model(vocab_size=99)
        )


def test_a_recurrent_model_is_refused():
    from transformers import MambaConfig, MambaForCausalLM

    model = MambaForCausalLM(MambaConfig(vocab_size=50, hidden_size=8, num_hidden_layers=1))
    with pytest.raises(ValueError, match="key-value cache"):
        speculative_generate(model, PROMPT, max_new_tokens=4)


@pytest.mark.parametrize("saved_as", [torch.bfloat16, torch.float32])
def test_packing_never_changes_the_logits(tiny_model, saved_as):
    from sidelight.lab.builtin.packed_linear import pack_linear_layers

    plain, packed = (tiny_model().to(saved_as).float() for _ in range(2))
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        pytest.skip("this build of torch has no FBGEMM, so nothing is packed")
    pack_linear_layers(packed)
    unpacked = [layer for layer in packed.modules() if type(layer) is torch.nn.Linear]
    assert bool(unpacked) == (saved_as is torch.float32)
    ids = torch.tensor([PROMPT])
    with torch.inference_mode():
        torch.testing.assert_close(packed(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)
