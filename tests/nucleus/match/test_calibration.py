import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from sidelight.nucleus.index.shard import Label
from sidelight.nucleus.match import fitting
from sidelight.nucleus.match.calibration import Noise, shipped_calibrations
from tests.nucleus.synthetic import index_of, prose


def fit(folder, documents, length=100):
    shards = index_of(folder, dict(enumerate(documents))).shards
    return fitting.fit_length(shards, length, np.random.default_rng(0))


def test_the_bound_lies_below_a_known_distribution_but_near_it(tmp_path):
    # Between windows of independent normal sizes, distance follows a chi distribution.
    sizes = np.random.default_rng(0).normal(5000, 500, 200_000).astype(int)
    exact = stats.chi(100, scale=500 * 2**0.5)
    fitted = fit(tmp_path, [sizes])
    assert fitted.median == pytest.approx(exact.median(), rel=0.01)
    assert fitted.bound == pytest.approx(exact.ppf(1e-18), rel=0.2)
    assert fitted.tail_holds
    assert (fitted.variable_share, fitted.repeats) == (1, 0)


def test_a_heavy_lower_tail_is_reported_and_lowers_the_bound(tmp_path):
    rng, text = np.random.default_rng(0), prose(60_000)
    plain = fit(tmp_path / "plain", [text])
    template = prose(100, 1)
    variants = [np.abs(template + rng.normal(0, 330, 100)).astype(int) for _ in range(700)]
    templated = fit(tmp_path / "templated", [text, *variants])
    assert plain.tail_holds
    assert not templated.tail_holds
    assert templated.tail[-1].observed > 2 * templated.tail[-1].expected
    assert templated.bound < plain.bound / 2


def test_copies_are_counted_as_repeats_and_leave_the_bound_alone(tmp_path):
    text = prose(20_000)
    once, thrice = fit(tmp_path / "a", [text]), fit(tmp_path / "b", [text] * 3)
    assert (once.repeats, thrice.repeats > 50) == (0, True)
    assert thrice.bound == pytest.approx(once.bound, rel=0.2)


def test_flat_text_is_not_variable(tmp_path):
    fitted = fit(tmp_path, [prose(40_000), prose(10_000, 1) // 20 + 1])
    assert fitted.variable_share == pytest.approx(0.8, abs=0.03)


def test_sampled_windows_are_even_and_stay_within_documents(tmp_path):
    documents = {"a": np.arange(5), "short": np.arange(100, 102), "b": np.arange(200, 204)}
    shards = index_of(tmp_path, documents, {"c": np.arange(300, 303)}).shards
    _, windows = fitting.sample_windows(shards, 3, 6000, np.random.default_rng(0))
    firsts, counts = np.unique(windows[:, 0], return_counts=True)
    assert firsts.tolist() == [0, 1, 2, 200, 201, 300]
    assert counts == pytest.approx([1000] * 6, rel=0.1)
    assert (np.diff(windows) == 1).all()


def test_the_noise_bound_is_the_mean_plus_ten_deviations():
    norm = stats.chi(250, scale=25)
    assert Noise(deviation=25).bound(250) == pytest.approx(norm.mean() + 10 * norm.std())


def test_measured_errors_with_heavy_tails_raise_the_noise_bound():
    rng = np.random.default_rng(0)
    normal = fitting.fit_noise(rng.normal(0, 25, 20_000))
    heavy = fitting.fit_noise(rng.standard_t(3, 20_000) * 25 / 3**0.5)
    assert normal.bound(250) == pytest.approx(Noise(deviation=25).bound(250), rel=0.03)
    assert heavy.bound(250) > 1.3 * normal.bound(250)


def test_calibration_is_redone_when_the_index_grows_and_keeps_its_noise(
    fingerprint, tmp_path, monkeypatch
):
    monkeypatch.setattr(fitting, "_QUERIES", 200)  # no bound is read here
    index, sizes = index_of(tmp_path / "index", {"a": prose(21_000)}), prose(400)
    errors = {"sizes": sizes.tolist(), "measured": (sizes + np.tile([7, -7], 200)).tolist()}
    Path("errors.json").write_text(json.dumps(errors))
    printed = fingerprint.json("calibrate", "index", "--errors", "errors.json")
    assert (printed["noise"]["deviation"], printed["shipped"]) == (7, None)
    assert [fit["length"] for fit in printed["fits"]] == [25, 50, 100, 250, 500]
    index.add([Label("b")], [prose(1000, 1)])
    redone = fitting.current(index)
    assert (redone.tokens, redone.noise.deviation) == (22_000, 7)
    assert fitting.saved(index) == redone


def test_sizes_that_never_vary_cannot_be_calibrated(fingerprint, tmp_path):
    index_of(tmp_path / "index", {"a": np.ones(21_000, int)})
    assert "whose sizes vary" in fingerprint.error("calibrate", "index")


def test_both_gpt2_models_have_a_shipped_calibration():
    shipped = {str(c.source): c for c in shipped_calibrations()}
    assert set(shipped) == {"distilbert/distilgpt2 at p = 0.9", "openai-community/gpt2 at p = 0.9"}
    for calibration in shipped.values():
        assert calibration.fits
        assert all(0 < fit.bound < fit.smallest for fit in calibration.fits)
