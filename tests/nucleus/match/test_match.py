import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sidelight.nucleus.match.calibration import shipped_calibrations
from sidelight.nucleus.match.fitting import current
from tests.nucleus.synthetic import index_of, prose

BOOK, SPEECH, REFRAIN = prose(30_000, 1), prose(9000, 2), prose(300, 3)
PASSAGE = BOOK[7000:7250]
FIXTURES = Path(__file__).parents[2] / "formats"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    song = np.concatenate([prose(100, 4), REFRAIN, prose(50, 5), REFRAIN])
    folder = tmp_path_factory.mktemp("index")
    current(index_of(folder, {"speech": SPEECH, "book": BOOK}, {"song": song}))
    return folder


@pytest.fixture
def index(built, tmp_path):
    return shutil.copytree(built, tmp_path / "index")


@pytest.fixture
def match(index, fingerprint):
    def run(sizes, *options):
        return fingerprint.json("match", index, saved(sizes), *options)

    return run


def saved(sizes, **fields):
    Path("trace.json").write_text(json.dumps({"sizes": np.asarray(sizes).tolist(), **fields}))
    return "trace.json"


def places(answer):
    return sorted((match["document"], match["offset"]) for match in answer["matches"])


def noisy(sizes, deviation, seed=0):
    return sizes + np.random.default_rng(seed).normal(0, deviation, len(sizes))


def test_a_noisy_passage_is_found_at_its_distance(match):
    trace = noisy(PASSAGE, 25)
    answer = match(trace, "--noise", 25)
    assert (places(answer), answer["method"]) == ([("book", 7000)], "distance")
    assert answer["matches"][0]["distance"] == pytest.approx(np.linalg.norm(trace - PASSAGE))


def test_mild_noise_that_leaves_distance_no_room_goes_on_to_shape(match):
    trace = noisy(PASSAGE[:80], 150)
    assert match(trace, "--noise", 150, "--method", "distance")["abstained"] == "too noisy"
    answer = match(noisy(PASSAGE[:80], 15), "--noise", 150)
    assert (places(answer), answer["method"]) == ([("book", 7000)], "shape")


def test_an_opening_made_without_context_does_not_move_the_offset(match):
    trace = np.concatenate([prose(8, 7) + 3000, PASSAGE[8:]]) * 1e-6
    assert places(match(trace)) == [("book", 7000)]


def test_the_radius_is_the_bound_less_the_noise_bound(match, fingerprint, index):
    fit = fingerprint.json("calibrate", index, "--noise", 25)["fits"][3]
    radius = fit["bound"] - fit["noise_bound"]
    step = radius / 250**0.5
    inside = match(PASSAGE + 0.999 * step, "--method", "distance")
    assert (places(inside), inside["radius"]) == ([("book", 7000)], pytest.approx(radius))
    assert places(match(PASSAGE + 1.001 * step, "--method", "distance")) == []


@pytest.mark.parametrize("seed", range(100, 110))
def test_an_absent_text_gives_no_match(match, seed):
    answer = match(prose(250, seed), "--noise", 25)
    assert (answer["matches"], answer["abstained"]) == ([], None)


@pytest.mark.parametrize("unit", [1, 1e-6])
def test_a_repeated_passage_is_found_in_every_place(match, unit):
    assert places(match(noisy(REFRAIN[20:], 10) * unit)) == [("song", 120), ("song", 470)]


def test_distance_never_matches_across_two_documents(match):
    trace = np.concatenate([SPEECH[-125:], BOOK[:125]])
    assert places(match(trace, "--method", "distance")) == []


@pytest.mark.parametrize(
    ("trace", "options", "reason"),
    [
        (PASSAGE[:10], (), "too short"),
        (PASSAGE[:30], ("--method", "shape"), "too short"),
        (np.full(250, 300), (), "too flat"),
        (np.full(250, 300), ("--method", "shape"), "too flat"),
        (noisy(np.full(250, 300), 25), ("--noise", 25), "too flat"),
        (noisy(PASSAGE, 400), ("--noise", 400), "too noisy"),
    ],
)
def test_it_abstains_with_the_reason(match, trace, options, reason):
    answer = match(trace, *options)
    assert (answer["matches"], answer["abstained"]) == ([], reason)
    assert reason in answer["reason"]


@pytest.mark.parametrize(
    "unit",
    [
        pytest.param(lambda s: 2e-3 + 3e-8 * s, id="seconds"),
        pytest.param(lambda s: 3e-13 * s, id="tiny"),
        pytest.param(lambda s: np.round((50_257 - s) / 40), id="hits on removed tokens"),
        pytest.param(lambda s: noisy(np.where(s > 256, 7.8, 1.0), 0.1), id="a step"),
        pytest.param(lambda s: s + 20 * np.arange(len(s)), id="drifting"),
        pytest.param(lambda s: np.where(np.arange(len(s)) % 25, s, 1e9), id="interrupted"),
    ],
)
def test_a_trace_in_another_unit_is_found_by_shape(match, unit):
    answer = match(unit(noisy(PASSAGE, 25)))
    assert (places(answer), answer["method"]) == ([("book", 7000)], "shape")
    assert places(match(unit(prose(250, 99)))) == []


@pytest.mark.parametrize(
    ("dropped", "spurious"), [([100], []), ([], [125]), ([30, 90, 91, 200], [60, 150, 151, 220])]
)
def test_dropped_and_spurious_steps_are_counted(match, dropped, spurious):
    trace = np.insert(np.delete(PASSAGE, dropped), spurious, 9000)
    [found] = match(noisy(trace, 5), "--noise", 5)["matches"]
    assert (found["document"], found["offset"]) == ("book", 7000)
    assert (found["dropped"], found["spurious"]) == (len(dropped), len(spurious))


def test_a_trace_with_edits_is_found_at_either_end_of_a_document(match):
    assert places(match(np.delete(BOOK[:250], [80, 160]))) == [("book", 0)]
    assert places(match(np.insert(BOOK[-250:], [80, 160], 700))) == [("book", 29_750)]


def test_a_rhythm_that_the_text_shares_is_not_a_match(fingerprint, tmp_path):
    def verse(count, seed):
        return prose(count, seed) // np.where(np.arange(count) % 2, 1, 12) + 1

    index_of(tmp_path / "verse", {"poem": verse(20_000, 1)})
    answer = fingerprint.json("match", "verse", saved(verse(1000, 2)), "--method", "shape")
    assert answer["matches"] == []


def test_a_long_trace_is_matched_by_its_start(match):
    answer = match(BOOK[5:25_000])
    assert (places(answer), answer["steps"]) == ([("book", 5)], 10_000)


def test_text_output_names_the_place(fingerprint, index):
    assert "book, offset 7000" in fingerprint.text("match", index, saved(PASSAGE), "--format=text")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": "gpt2"}, "the model gpt2, not made-up"),
        ({"top_p": 0.8}, "p = 0.8, not 0.9"),
        ({"top_p": 10**400}, "not 0.9"),
        ({"weights": "other"}, "another revision"),
        ({"version": 2}, "newer than this release"),
    ],
)
def test_a_trace_from_another_source_is_refused(fingerprint, index, fields, message):
    assert message in fingerprint.error("match", index, saved(PASSAGE, **fields))


@pytest.mark.parametrize(
    "content",
    [
        "",
        "7",
        "{}",
        "[]",
        '{"sizes": [1, "x"]}',
        "[1, NaN]",
        "[null]",
        "[[1]]",
        "[1e999]",
        "[true]",
    ],
)
def test_a_malformed_trace_is_one_line(fingerprint, index, content):
    Path("bad.json").write_text(content)
    assert "bad.json" in fingerprint.error("match", index, "bad.json")


@pytest.mark.parametrize("noise", ["-1", "nan", "inf"])
def test_impossible_noise_is_refused(fingerprint, index, noise):
    assert "--noise" in fingerprint.error("match", index, saved(PASSAGE), "--noise", noise)


def test_a_truncated_or_missing_shard_is_named(fingerprint, index):
    shard = index / "shard-000002.bin"
    shard.write_bytes(shard.read_bytes()[:-9])
    assert "shard-000002.bin is truncated" in fingerprint.error("match", index, saved(PASSAGE))
    shard.unlink()
    assert "shard-000002.bin is missing" in fingerprint.error("calibrate", index)


def test_calibrate_notices_a_changed_byte(fingerprint, index):
    shard = index / "shard-000001.bin"
    shard.write_bytes(b"\xff\xff" + shard.read_bytes()[2:])
    assert "checksum" in fingerprint.error("calibrate", index)


@pytest.mark.parametrize("name", ["index.json", "calibration.json"])
def test_a_newer_version_is_refused(fingerprint, index, name):
    (index / name).write_text('{"version": 2}')
    assert "version 2 is newer" in fingerprint.error("match", index, saved(PASSAGE))


def test_a_manifest_cannot_point_outside_its_folder(fingerprint, index):
    manifest = index / "index.json"
    manifest.write_text(manifest.read_text().replace("shard-000001", "../shard-000001"))
    assert "damaged" in fingerprint.error("match", index, saved(PASSAGE))


@pytest.mark.parametrize("shipped", list(shipped_calibrations()), ids=lambda c: c.shipped)
def test_a_small_index_names_the_shipped_calibration(fingerprint, tmp_path, shipped):
    index_of(tmp_path / "small", {"speech": SPEECH}, source=shipped.source)
    answer = fingerprint.json("match", "small", saved(noisy(SPEECH[40:290], 25)), "--noise", 25)
    assert (places(answer), answer["method"]) == ([("speech", 40)], "distance")
    assert answer["shipped_calibration"] == shipped.shipped
    assert shipped.shipped in fingerprint.text("calibrate", "small")


def test_a_small_index_with_nothing_shipped_says_so(fingerprint, cli, tmp_path):
    index_of(tmp_path / "small", {"speech": SPEECH})
    trace = saved(SPEECH[40:290])
    refusal = fingerprint.error("match", "small", trace, "--method=distance")
    by_shape = cli("fingerprint", "match", "small", trace)
    assert "no calibration is shipped" in refusal
    assert "no calibration is shipped" in by_shape.stderr
    assert places(json.loads(by_shape.stdout)) == [("speech", 40)]


def test_version_1_files_still_open(fingerprint):
    index = shutil.copytree(FIXTURES / "fingerprint-index-v1", "v1")
    answer = fingerprint.json("match", index, FIXTURES / "fingerprint-trace-v1.json")
    assert (places(answer), answer["matches"][0]["distance"]) == (
        [("speeches/gettysburg.txt", 0)],
        0,
    )
