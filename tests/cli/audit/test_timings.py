import json

import numpy as np
import pytest


def write_runs(path, shift=0.0, count=400, shuffled=True):
    rng = np.random.default_rng(0)
    is_slow = (rng.permutation(count) if shuffled else np.arange(count)) >= count // 2
    seconds = rng.normal(0.1, 0.005, count) + shift * is_slow
    rows = [
        f"{'miss' if slow else 'hit'},{s:.6f}" for slow, s in zip(is_slow, seconds, strict=True)
    ]
    path.write_text("\n".join(["class,seconds", *rows]) + "\n")
    return path


@pytest.mark.parametrize(
    ("shift", "count", "verdict", "code"),
    [(0.02, 400, "leak", 1), (0, 400, "clear", 0), (0, 8, "inconclusive", 3)],
)
def test_each_verdict_has_its_exit_code(cli, tmp_path, shift, count, verdict, code):
    file = write_runs(tmp_path / "runs.csv", shift, count)
    text, stored = cli("audit", "timings", file), cli("audit", "timings", file, "--format", "json")
    assert (text.code, stored.code) == (code, code)
    assert f"{verdict}  timings" in text.stdout
    result = json.loads(stored.stdout)
    (finding,) = result["findings"]
    assert (result["schema"], finding["verdict"], finding["samples"]) == (1, verdict, count)
    assert len(finding["raw"]["values"]) == count


def test_a_leak_says_which_class_is_faster_and_by_how_much(cli, tmp_path):
    run = cli("audit", "timings", write_runs(tmp_path / "runs.csv", 0.02), "--format", "json")
    (finding,) = json.loads(run.stdout)["findings"]
    assert finding["effect"] == {"value": pytest.approx(0.02, abs=0.002), "unit": "s"}
    assert finding["summary"].startswith('"hit" is')


def test_the_columns_that_were_used_are_named(cli, tmp_path):
    (file := tmp_path / "runs.csv").write_text("arm,wait,size\na,1,7\nb,2,8\n")
    run = cli("audit", "timings", file, "--class-column", "arm", "--time-column", "wait")
    assert 'the column "wait", by "arm"' in run.stdout
    assert "seconds were assumed" in run.stdout


def test_a_jmeter_file_owns_up_to_its_failures_and_its_other_times(cli, tmp_path):
    rows = "timeStamp,elapsed,label,success,Latency\n1,9,a,true,3\n2,8,b,false,4\n3,7,a,true,2"
    (file := tmp_path / "runs.jtl").write_text(rows)
    said = cli("audit", "timings", file).stdout
    assert ('Not probed: the column "latency"' in said, "1 of the requests" in said) == (True, True)


def test_only_classes_measured_in_blocks_get_the_drift_warning(cli, tmp_path):
    assert "drift" in cli("audit", "timings", write_runs(tmp_path / "a.csv", shuffled=False)).stdout
    assert "drift" not in cli("audit", "timings", write_runs(tmp_path / "b.csv")).stdout


@pytest.mark.parametrize(("effect", "code"), [("0.01%", 3), ("10us", 3), ("0.01", 0), ("x", 2)])
def test_the_minimum_effect_decides_between_clear_and_inconclusive(cli, tmp_path, effect, code):
    file = write_runs(tmp_path / "runs.csv")
    assert cli("audit", "timings", file, "--min-effect", effect).code == code


def test_a_baseline_or_a_higher_threshold_accepts_a_leak(cli, tmp_path):
    file, known = write_runs(tmp_path / "runs.csv", 0.02), tmp_path / "known.json"
    assert cli("audit", "timings", file, "--format", "json", "--out", known).code == 1
    assert cli("audit", "timings", file, "--baseline", known).code == 0
    assert cli("audit", "timings", file, "--fail-on", "high").code == 0
    other = write_runs(tmp_path / "other.csv", 0.02)
    assert cli("audit", "timings", other, "--baseline", known).code == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("class,seconds\n", "no rows"),
        ("class,seconds\na,1\na,2\n", 'only the class "a"'),
        ("class,seconds\na,1\nb,fast\n", 'line 3: "fast" is not a duration'),
        ("class,seconds\na,1\nb,nan\n", "not a duration"),
        ("class,seconds\na,1\nb,-1\n", "not a duration"),
        ("class,seconds\na,1\nb,2\nc,3\n", "third class"),
        ("class,time\na,1\nb,2\n", '"seconds"'),
        ("class,seconds\na,0,5\nb,0,6\n", "3 cells under 2 columns"),
        ("class;ms\na;1,234\nb;987\n", "ambiguous"),
        ("class,start_ms,end_ms\na,1,2\nb,3,4\n", "both hold times"),
    ],
)
def test_a_bad_file_gives_one_line_and_exit_code_2(cli, tmp_path, content, cause):
    (tmp_path / "runs.csv").write_text(content)
    run = cli("audit", "timings", tmp_path / "runs.csv")
    assert (run.code, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert cause in run.stderr


def test_a_file_past_the_limit_is_refused_unread(cli, tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(1 << 33)
    assert "limit of 64 MiB" in cli("audit", "timings", tmp_path / "huge.csv").stderr


rng = np.random.default_rng(1)
MISS = rng.permutation(400) % 2
COLUMNS = {
    "c": np.where(MISS, "miss", "hit"),
    "leaky": rng.normal(0.1, 0.003, 400) + 0.02 * MISS,
    "steady": rng.normal(0.05, 0.002, 400),
    "noisy": rng.normal(1, 0.25, 400),
    "clock": 100 + np.arange(400) / 4,
    "flag": rng.choice([200, 429], 400),
    "levels": np.where(MISS, rng.choice([0, 8], 400), 512),
}


def write_log(path, header, row, sorted_by="clock", count=400):
    order = np.argsort(COLUMNS[sorted_by][:count], kind="stable")
    rows = [row.format(**{name: cells[at] for name, cells in COLUMNS.items()}) for at in order]
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize(
    ("header", "row", "sorted_by", "code", "words"),
    [
        ("class,first_token,queue_time", "{c},{leaky},{steady}", "clock", 3, 'in "first_token"'),
        ("class,load,queue_time", "{c},{noisy},{steady}", "clock", 0, 'probed: the column "load"'),
        ("class,seconds,entropy", "{c},{steady},{leaky}", "clock", 0, 'the column "seconds"'),
        ("class,total_ms,queue_ms", "{c},{leaky},{steady}", "leaky", 3, 'in "total_ms"'),
        ("class,latency,queue_ms", "{c},{leaky},{steady}", "leaky", 2, "both hold times"),
        ("class,latency_per_req_ms", "{c},{leaky}", "clock", 1, "faster"),
        ("class,latency,gc_time", "{c},{leaky}e11,{steady}", "clock", 2, "both hold times"),
        ("class,seconds", "{c},{leaky}", "leaky", 1, "sorted by duration"),
        ("class,time,value", "{c},{clock},{leaky}", "c", 2, "--time-column"),
        ("prefix,worker,latency", "{levels},{flag},{leaky}", "clock", 2, "--class-column"),
        ("scenario,status,latency", "hit,{flag},{steady}", "clock", 2, "--class-column"),
        ("timeStamp,elapsed,label,Latency", "1,{steady},{c},{leaky}", "clock", 3, 'in "latency"'),
        ("timeStamp,elapsed,label,bytes", "1,{steady},{c},{levels}", "clock", 0, '"elapsed"'),
        ("timeStamp,elapsed,label,success", "1,{steady},{c},false", "clock", 3, "that succeed"),
    ],
)
def test_a_log_is_not_clear_on_a_column_that_may_be_the_wrong_one(
    cli, tmp_path, header, row, sorted_by, code, words
):
    run = cli("audit", "timings", write_log(tmp_path / "log.csv", header, row, sorted_by))
    assert (run.code, words in run.stdout + run.stderr) == (code, True)


def test_naming_the_time_column_settles_the_doubt(cli, tmp_path):
    file = write_log(tmp_path / "log.csv", "class,score,wall_time", "{c},{leaky},{steady}")
    assert cli("audit", "timings", file, "--time-column", "wall_time").code == 0


def test_sorting_a_noisy_file_does_not_make_it_clear(cli, tmp_path):
    file = write_log(tmp_path / "log.csv", "class,latency", "{c},{noisy}", "noisy", count=80)
    assert cli("audit", "timings", file).code == 3


@pytest.mark.parametrize(("status", "code"), [(0, 0), (7, 3)])
def test_hyperfines_commands_must_have_succeeded(cli, tmp_path, status, code):
    runs = [
        {"command": name, "times": times.tolist(), "exit_codes": [status] * len(times)}
        for name, times in zip("ab", np.split(COLUMNS["steady"], 2), strict=True)
    ]
    (file := tmp_path / "runs.json").write_text(json.dumps({"results": runs}))
    assert cli("audit", "timings", file).code == code
