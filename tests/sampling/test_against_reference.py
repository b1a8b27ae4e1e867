"""Every code path on the same generated rows, against the sorted reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from sidelight.sampling import nucleus_sizes, sample_top_p, top_p_filter
from tests.sampling.reference import TORCH_TYPES, assert_kept, mass_before


@st.composite
def rows(draw):
    width = draw(st.sampled_from([16, 32, 64]))
    ordinary = st.floats(-12, 12, width=width)
    extreme = st.floats(width=width, allow_nan=False, allow_infinity=False) | st.just(-np.inf)
    elements = draw(st.sampled_from([ordinary, ordinary | extreme]))
    row = draw(arrays(f"float{width}", st.integers(1, 700), elements=elements))
    row[draw(st.integers(0, len(row) - 1))] = draw(ordinary)
    return row


@settings(max_examples=300)
@given(row=rows(), p=st.floats(0, 1))
def test_kept_set_equals_the_reference(on_every_path, row, p):
    before = mass_before(row.astype(np.float64))

    def check():
        filtered = top_p_filter(row, p)
        kept = np.isfinite(filtered)
        assert_kept(row, p, kept, before)
        assert filtered.dtype == row.dtype
        assert np.array_equal(filtered, np.where(kept, row, -np.inf))
        assert nucleus_sizes(row, p) == kept.sum()
        assert kept[sample_top_p(row, p, seed=0)]
        assert before[sample_top_p(row, p)] <= p + 1e-6

    on_every_path(check)


@pytest.mark.parametrize("dtype", TORCH_TYPES)
@pytest.mark.parametrize("spread", [0.01, 1, 4])
def test_large_vocabularies_in_every_type(on_every_path, dtype, spread):
    noise = torch.randn(4, 128_257, dtype=torch.float64, generator=torch.manual_seed(0))
    logits, shares = (noise * spread).to(dtype), [0.1, 0.5, 0.9, 0.9999]
    exact = [(row, mass_before(row)) for row in logits.double().numpy()]

    def check():
        filtered = top_p_filter(logits, torch.tensor(shares, dtype=torch.float64))
        assert filtered.dtype == dtype
        for (row, before), p, kept in zip(exact, shares, filtered.isfinite(), strict=True):
            assert_kept(row, p, kept.numpy(), before)

    on_every_path(check)
