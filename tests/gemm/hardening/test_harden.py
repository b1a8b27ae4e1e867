import copy
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from sidelight.gemm import harden  # noqa: E402


def assert_same(model, *inputs, **options):
    model = model.eval()
    with torch.no_grad():
        expected = model(*inputs)
    hardened = harden(copy.deepcopy(model), **options)
    torch.testing.assert_close(hardened(*inputs), expected, rtol=1e-4, atol=1e-5)
    assert hardened.tiles_used > 0
    return hardened


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@settings(max_examples=60)
@given(*[st.integers(1, 20)] * 3, st.tuples(*[st.integers(2, 7)] * 3), st.booleans())
def test_any_linear_layer_gives_the_same_output(batch, inputs, outputs, tile, double):
    dtype = torch.float64 if double else torch.float32
    layer = nn.Linear(inputs, outputs, dtype=dtype)
    assert_same(layer, torch.randn(batch, inputs, dtype=dtype), tile=tile)


@settings(max_examples=40)
@given(*[st.integers(1, 2)] * 4, st.integers(1, 3), st.integers(0, 2), st.integers(1, 3))
def test_any_convolution_gives_the_same_output(batch, groups, stride, gap, size, padding, axes):
    kind = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1]
    layer = kind(2 * groups, 3 * groups, size, stride, padding, gap, groups)
    assert_same(layer, torch.randn(batch, 2 * groups, *[6] * axes), tile=(8, 32, 8))


def test_attention_and_norms_give_the_same_output():
    assert_same(nn.TransformerEncoderLayer(32, 4, 48, batch_first=True), torch.randn(2, 9, 32))
    assert_same(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), torch.randn(1, 3, 9, 9))


def test_a_hardened_language_model_generates_the_same_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=99)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(99, (2, 5))
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 4, "pad_token_id": 0}
    expected = model.generate(prompt, **options)
    assert torch.equal(harden(model).generate(prompt, **options), expected)


def test_it_works_in_and_out_of_inference_mode():
    layer, x = nn.Linear(5, 7), torch.randn(3, 5)
    expected, hardened = layer(x).detach(), harden(copy.deepcopy(layer), tile=(3, 9, 11))
    with torch.inference_mode():
        torch.testing.assert_close(hardened(x), expected)
    torch.testing.assert_close(hardened(x), expected)


def test_new_weights_are_used_and_a_copy_stays_hardened():
    layer, x = harden(nn.Linear(5, 7)), torch.randn(3, 5)
    layer(x)
    other = nn.Linear(5, 7)
    layer.load_state_dict(other.state_dict())
    torch.testing.assert_close(layer(x), other(x).detach())
    layer.weight.data += 1
    torch.testing.assert_close(layer(x), other(x).detach() + x.sum(1, keepdim=True))
    restored = pickle.loads(pickle.dumps(layer))
    restored.tiles_used = 0
    torch.testing.assert_close(restored(x), layer(x))
    assert restored.tiles_used == 1


def test_a_call_over_budget_is_refused():
    with pytest.raises(ValueError, match="needs 4 tiles; the budget is 3"):
        harden(nn.Linear(256, 64), budget=3)(torch.randn(2, 256))


@pytest.mark.parametrize(
    ("model", "shape"), [(nn.ConvTranspose2d(2, 2, 3), (1, 2, 5, 5)), (nn.Bilinear(3, 3, 3), None)]
)
def test_products_that_cannot_be_tiled_are_refused_and_not_run_bare(model, shape):
    inputs = [torch.randn(shape)] if shape else [torch.randn(2, 3)] * 2
    with pytest.raises(NotImplementedError, match="harden cannot tile"):
        harden(model)(*inputs)


@pytest.mark.parametrize("options", [{"budget": 0}, {"budget": 1.5}, {"tile": (1, 2, 2)}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match="must be"):
        harden(nn.Linear(2, 2), **options)
