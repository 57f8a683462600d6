import json
import math
import os
from dataclasses import asdict, make_dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from accumlab import compare
from accumlab.experiments import Comparison, Row, leak, load, results, sweep

FIXTURES = Path(__file__).parent / "format_1"


@pytest.mark.parametrize(
    "run",
    [
        lambda: compare("digits", batch_size=10, micro_batch_size=4, repeats=1),
        lambda: sweep("nuclei", ["big_batch", "divide_by_n"], batch_size=8, micro_batch_sizes=[1, 2], limit=1e6),
        lambda: leak(5),
    ],
)
def test_loads_back_to_the_same_table_and_plot(run, tmp_path):
    result = run()
    result.save(tmp_path / "é 1.json")
    loaded = load(tmp_path / "é 1.json")
    assert loaded == result and str(loaded) == str(result) and loaded.plot().png() == result.plot().png()
    document = json.loads((tmp_path / "é 1.json").read_text())
    assert document["format"] == 1 and {"device", "versions", "settings", "rows"} <= document.keys()


@pytest.mark.parametrize("name", ["sweep", "leak"])
def test_files_in_format_1_still_open_whole(name, tmp_path):
    result = load(FIXTURES / f"{name}.json")
    assert str(result) + "\n" == (FIXTURES / f"{name}.txt").read_text(encoding="utf-8") and result.plot().png()
    result.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads((FIXTURES / f"{name}.json").read_text())


def test_errors_that_are_not_finite_survive_as_strict_json(tmp_path):
    result = load(FIXTURES / "sweep.json")
    replace(result, rows=(replace(result.rows[1], error=math.nan, cosine=math.inf),)).save(tmp_path / "a.json")
    json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    loaded = load(tmp_path / "a.json")
    assert math.isnan(loaded.rows[0].error) and loaded.rows[0].cosine == math.inf and loaded.plot().png()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_that_windows_has_saved_again(encoding, tmp_path):
    (tmp_path / "a.json").write_text((FIXTURES / "sweep.json").read_text(), encoding=encoding, newline="\r\n")
    assert load(tmp_path / "a.json") == load(FIXTURES / "sweep.json")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[1]", '"format"'),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*upgrade accumlab"),
        (lambda text: text.replace('"kind": "compare"', '"kind": "check"'), "not one of compare, leak"),
        (lambda text: text.replace('"rows"', '"rose"'), "no 'rows'"),
        (lambda text: text.replace('"cosine"', '"sine"'), "no 'cosine'"),
        (lambda text: text.replace('"error": null', '"error": "small"'), "error can't be 'small'"),
        (lambda text: text.replace('"batch_size"', '"size"'), "'batch_size'"),
    ],
)
def test_a_damaged_or_newer_file_gets_a_clear_error(damage, message, tmp_path):
    (tmp_path / "a.json").write_text(damage((FIXTURES / "sweep.json").read_text()))
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "a.json")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("disk full")

    (tmp_path / "a.json").write_text("earlier")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="disk full"):
        load(FIXTURES / "leak.json").save(tmp_path / "a.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_field_that_rows_gain_later_does_not_make_older_files_unreadable(monkeypatch):
    wider = make_dataclass("Row", [("joules", float | None, None)], bases=(Row,), frozen=True)
    later = make_dataclass("Later", [("rows", tuple[wider, ...])], bases=(Comparison,), frozen=True)
    expected = [{**asdict(row), "joules": None} for row in load(FIXTURES / "sweep.json").rows]
    monkeypatch.setitem(results.RESULT_CLASSES, "compare", later)
    assert list(map(asdict, load(FIXTURES / "sweep.json").rows)) == expected


def test_numpys_numbers_are_taken_and_saved(tmp_path):
    settings = {"batch_size": np.int64(8), "limit": np.int64(10**8)}
    swept = sweep("digits", ["accumulate"], micro_batch_sizes=2 ** np.arange(3), measure=[], **settings)
    for result in (swept, leak(np.int32(2), **{**settings, "limit": np.float32(1e8)})):
        result.save(tmp_path / "a.json")
        assert load(tmp_path / "a.json") == result
    assert swept.settings["micro_batch_sizes"] == [1, 2, 4]
