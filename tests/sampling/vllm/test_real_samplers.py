"""The hooks on vLLM's own classes. Run these in an environment that has its CPU build."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sidelight.errors import SidelightError
from sidelight.nucleus.samplers.vllm import metadata_for, sampler_for
from tests.sampling.reference import assert_follows, nucleus, tied_and_masked

vllm = pytest.importorskip("vllm")
plugin = pytest.importorskip("sidelight.sampling.vllm")

ROW = tied_and_masked(np.float32)
SETTINGS = [
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.6, "min_p": 0.2},
    {"top_k": 20},
    {"temperature": 0},
]
CPU = torch.device("cpu")


def expected(temperature=1, top_p=1, top_k=0, min_p=0):
    return nucleus(ROW, top_p, temperature, top_k, early_min_p=min_p)


def rows(count):
    return torch.from_numpy(ROW).repeat(count, 1)


def assert_mixed_batch(tokens):
    for drawn, settings in zip(tokens[:3], SETTINGS, strict=False):
        assert_follows(drawn.numpy(), expected(**settings))
    assert set(tokens[3].tolist()) == {ROW.argmax()}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002 (vLLM draws the requests' seeds from it)


def test_a_mixed_batch_follows_each_requests_settings_without_vllms_sort(monkeypatch):
    sampler, sample = sampler_for([vllm.SamplingParams(**s) for s in SETTINGS] * 50, len(ROW))
    plugin.replace_steps(sampler)
    for name in ("sort", "topk", "softmax", "argmax", "exponential_"):
        monkeypatch.setattr(torch.Tensor, name, None)
    tokens = torch.cat([sample(rows(200)) for _ in range(60)])
    monkeypatch.undo()
    assert_mixed_batch(tokens.view(-1, 4).T)


def test_a_seed_gives_the_same_tokens_whatever_else_is_in_the_batch():
    def drawn(seed, others):
        requests = [vllm.SamplingParams(**settings) for settings in SETTINGS[:others]]
        requests.append(vllm.SamplingParams(top_p=0.9, seed=seed))
        sampler, sample = sampler_for(requests, len(ROW))
        plugin.replace_steps(sampler)
        return [int(sample(rows(len(requests)))[-1]) for _ in range(20)]

    assert drawn(1, others=0) == drawn(1, others=4) != drawn(2, others=0)
    assert len(set(drawn(1, others=0))) > 10


@pytest.fixture
def first_runner():
    return pytest.importorskip("vllm.v1.sample.sampler")


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs", "processed_logits"])
def test_logprobs_are_vllms_own_in_every_mode(first_runner, mode):
    metadata = metadata_for([vllm.SamplingParams(**s) for s in SETTINGS], len(ROW))
    metadata, logits = replace(metadata, max_num_logprobs=-1), torch.randn(4, len(ROW))
    theirs, ours = first_runner.Sampler(mode), first_runner.Sampler(mode)
    plugin.replace_steps(ours)
    reported = [s(logits.clone(), metadata).logprobs_tensors.logprobs for s in (theirs, ours)]
    assert torch.allclose(*reported, atol=1e-5)


def test_an_operators_processor_still_runs_after_the_temperature(first_runner):
    metadata = metadata_for([vllm.SamplingParams(temperature=0.5)] * 4000, len(ROW))
    cut = SimpleNamespace(apply=lambda logits: logits.masked_fill(logits < 2.05, -torch.inf))
    metadata.logitsprocs.argmax_invariant.append(cut)
    plugin.replace_steps(sampler := first_runner.Sampler())
    tokens = sampler(rows(4000), metadata).sampled_token_ids[:, 0]
    assert_follows(tokens.numpy(), nucleus(np.where(ROW > 1.02, ROW, -np.inf), 1, 0.5))


def assert_verified(tokens, lengths, drafts):
    """Every draft is the best token. `tokens` has a line for each request."""
    best = ROW.argmax()
    assert_mixed_batch(tokens[:, 0].view(-1, 4).T)
    for line, length, drafted in zip(tokens.tolist(), lengths.tolist(), drafts, strict=True):
        assert 1 <= length <= drafted + 1
        assert line[: length - 1] == [best] * (length - 1)
        assert length == drafted + 1 or line[length - 1] != best
    second = tokens[::4, 1][lengths[::4] > 1]
    assert len(set(second.tolist())) > 10
    assert expected(**SETTINGS[0])[second].all()


def test_the_first_runners_drafts_are_verified_exactly(first_runner, monkeypatch):
    from vllm.v1.sample import rejection_sampler
    from vllm.v1.spec_decode.metadata import SpecDecodeMetadata

    for name in ("rejection_sample", "apply_sampling_constraints"):
        monkeypatch.setattr(rejection_sampler, name, getattr(rejection_sampler, name))
    verifier = rejection_sampler.RejectionSampler(sampler := first_runner.Sampler())
    plugin.replace_steps(sampler)
    plugin.runner_v1.replace_verification(verifier)
    drafts = [2, 0, 1] * 4000
    lines = [[int(ROW.argmax())] * count for count in drafts]
    metadata = metadata_for([vllm.SamplingParams(**s) for s in SETTINGS] * 3000, len(ROW))
    verified = verifier(SpecDecodeMetadata.make_dummy(lines, CPU), None, rows(1), metadata)
    tokens = verified.sampled_token_ids
    assert_verified(tokens, (tokens >= 0).sum(-1), drafts)


def test_the_gpu_runners_sampler_and_verifier_on_cpu_tensors(monkeypatch):
    """Its constructor and penalties need Triton, so only what the hooks touch is built."""
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.sample.sampler import Sampler
    from vllm.v1.worker.gpu.sample.states import SamplingStates
    from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

    from_host = SimpleNamespace(copy_to_uva=torch.from_numpy)
    monkeypatch.setattr(buffer_utils, "UvaBufferPool", lambda *_: from_host)
    drafts = [2, 0, 1] * 4000
    sampler, verifier = object.__new__(Sampler), object.__new__(RejectionSampler)
    vars(sampler).update(
        sampling_states=SamplingStates(len(drafts), len(ROW)),
        needs_logits_processing=np.zeros(len(drafts), bool),
        logprobs_mode="raw_logprobs",
        return_sampling_mask=False,
        trace_replay_state=None,
    )
    vars(verifier).update(sampler=sampler, num_speculative_steps=2)
    for row, settings in enumerate(SETTINGS * 3000):
        sampler.sampling_states.add_request(row, vllm.SamplingParams(**settings))
    runner = SimpleNamespace(sampler=sampler, rejection_sampler=verifier)
    with pytest.raises(SidelightError, match="synthetic"):
        plugin._replace_in(runner, SimpleNamespace(rejection_sample_method="synthetic"))
    plugin._replace_in(runner, SimpleNamespace(rejection_sample_method="standard"))

    requests, counts = torch.arange(len(drafts)), torch.tensor(drafts) + 1
    later = [None] * (not vllm.__version__.startswith("0.30"))
    batch = requests, requests, requests.numpy(), requests * 0, None, None, *later
    assert_mixed_batch(sampler.sample(rows(len(drafts)), *batch)[0].view(-1, 4).T)

    owners = requests.repeat_interleave(counts)
    bounds = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    places = torch.arange(len(owners)) - bounds[owners]
    inputs = torch.full_like(owners, ROW.argmax())
    batch = inputs, places, bounds, requests, requests.numpy(), owners, places, *later
    _, tokens, lengths = verifier._verify(rows(len(owners)), None, *batch)
    assert_verified(tokens, lengths, drafts)
