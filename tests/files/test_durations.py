import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sidelight.errors import SidelightError
from sidelight.files.durations import read_durations

CLEAN = "class,seconds\nhit,0.25\nmiss,1.5\nhit,0.125\n"
SAVED = {
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "upper case": CLEAN.upper().encode(),
    "title and empty rows": ("Run 7, Monday\n\n" + CLEAN.replace("\n", "\n,\n")).encode(),
    "quoted decimal commas": b'class,seconds\nhit,"0,25"\nmiss,"1,5"\nhit,"0,125"\n',
    "extra columns": b"n, Time (ms), Class\n1, 250, hit\n2, 1500, miss\n3, 125, Hit\n",
    "Windows micro sign": "class,µs\nhit,25e4\nmiss,15e5\nhit,125000\n".encode("cp1252"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "runs.csv").write_bytes(SAVED[form])
    durations = read_durations(tmp_path / "runs.csv")
    assert durations.classes == ("hit", "miss")
    assert durations.is_second.tolist() == [False, True, False]
    assert durations.seconds.tolist() == pytest.approx([0.25, 1.5, 0.125])


@given(body=st.text('ab,;."\n\r\0 01e-', max_size=40))
def test_any_body_is_read_or_refused_with_a_message(tmp_path_factory, body):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("class,seconds\na,1\nb,2\n" + body)
    with contextlib.suppress(SidelightError):
        durations = read_durations(path)
        assert durations.seconds[:2].tolist() == [1, 2]
        assert (durations.seconds >= 0).all()


def test_a_point_that_may_mark_thousands_is_refused_unless_every_value_has_decimals(tmp_path):
    (path := tmp_path / "runs.csv").write_text("class;ms\na;2.824\nb;261\n")
    with pytest.raises(SidelightError, match=r'line 2: the point in "2\.824" is ambiguous'):
        read_durations(path)
    path.write_text("class;ms\na;2.824\nb;261.000\n")
    assert read_durations(path).seconds.tolist() == pytest.approx([2.824e-3, 0.261])
