"""The ready learner for tables: what it makes of a site's file, and what it refuses."""

import os
import subprocess
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

from fedkeel import Site, notices
from fedkeel.learning.table import build
from fedkeel.tables.names import BadTable
from tests.builders import ROOT
from tests.manual import pages

CLEAN = "age,ward,chol\n63,Zürich,233.5\n41,Bern,\n57,Genève,-0.5\n"
EXPECTED = {"age": [63, 41, 57], "ward": ["Zürich", "Bern", "Genève"], "chol": [233.5, None, -0.5]}
SEMICOLONS = CLEAN.replace(",", ";")
NO_HEADER = CLEAN.partition("\n")[2]
JANUARY_2 = 1704153600
HEART = ROOT.parent / "shared/data/heart"


@pytest.fixture(autouse=True)
def given(tmp_path, monkeypatch):
    """Work in an empty folder, and collect the notices. A test that expects one has to take it out."""
    monkeypatch.chdir(tmp_path)
    with notices.collected_in(collected := []):
        yield collected
    assert collected == []


def learner(content=None, *, name="basel", seed=0, **config):
    config = {"file": "site.csv"} | config
    if content is not None:
        Path(config["file"]).write_bytes(content.encode() if isinstance(content, str) else content)
    return build(Site(name=name, seed=seed, config=config))


def lists(table):
    for values in table.values():
        assert type(values) is np.ndarray
        assert values.dtype == np.float64 or {type(value) for value in values} <= {str, type(None)}
    return {name: [None if v != v else v for v in values.tolist()] for name, values in table.items()}


def read(content=None, **config):
    return lists(learner(content, **config).table())


def column(cells, **config):
    return read("n\tx\n" + "".join(f"-1\t{cell}\n" for cell in cells), **config)["x"]


def parquet(query, file="site.parquet"):
    with duckdb.connect() as database:
        database.sql(query).write_parquet(file)
    return file


SAVED = {
    "clean": (CLEAN, {}),
    "semicolons": (SEMICOLONS, {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "spaces as separators": (CLEAN.replace(",", " "), {"separator": " "}),
    "a byte-order mark": ("\ufeff" + CLEAN, {}),
    "CRLF": (CLEAN.replace("\n", "\r\n"), {}),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 2), {}),
    "no last line end": (CLEAN.rstrip(), {}),
    "a title": ("Patients of 2024\n\n" + CLEAN, {}),
    "a title with a comma": ("Patients, 2024\n" + SEMICOLONS, {}),
    "a title that Excel has padded": ("Patients;;\n;;\n" + SEMICOLONS, {}),
    "Excel's line for the separator": ("sep=;\n" + SEMICOLONS, {}),
    "empty rows": ("\n" + SEMICOLONS.replace("\n41", "\n\n;;\n  \n;;;;;\n41") + ";;\n\n", {}),
    "an empty row in quotes": (CLEAN + '"","",""\n', {}),
    "trailing empty columns": (CLEAN.replace("\n", ",,\n"), {}),
    "trailing separators in the data only": ("age,ward,chol\n" + NO_HEADER.replace("\n", ",\n"), {}),
    "spaces round cells": (CLEAN.replace(",", " , ").replace("41", "\xa041"), {}),
    "quotes": ('"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"', {}),
    "separate accents": (CLEAN.replace("ü", "u\u0308"), {}),
    "a typographic minus": (CLEAN.replace("-", "\u2212"), {}),
    "decimal commas": (SEMICOLONS.replace(".", ","), {"decimal": ","}),
    "quoted decimal commas": (CLEAN.replace("233.5", '"233,5"').replace("-0.5", '"-0,5"'), {"decimal": ","}),
    "latin-1": (CLEAN.encode("latin-1"), {"encoding": "latin-1"}),
    "utf-16": (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
    "a mark": (CLEAN.replace("Bern,", "Bern, ? "), {"missing": ["NA", "?"]}),
    "a mark that is not in a list": (CLEAN.replace("Bern,", "Bern,it's gone"), {"missing": "it's gone"}),
    "a numeric mark": (CLEAN.replace("Bern,", "Bern,-9.0"), {"missing": [-9]}),
    "no header": (NO_HEADER, {"header": list(EXPECTED)}),
    "a header that is also in the config": ("Title\n" + CLEAN, {"header": ["chol", "AGE", "ward"]}),
    "other names": (CLEAN.replace("age", "Alter"), {"rename": {"ALTER": "age"}}),
    "settings that a site takes back": (CLEAN, {"header": None, "decimal": None}),
    "a learner's own settings": (CLEAN, {"alpha": 1, "files": 2, "target": "age", "testSize": 3}),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_as_hospitals_save_it_gives_the_clean_table(how):
    content, config = SAVED[how]
    assert list(read(content, **config).items()) == list(EXPECTED.items())


def test_windows_1252_has_the_characters_that_latin_1_lacks():
    content = "n,note\n1,5 € \u2013 Œ\n".encode("cp1252")
    assert read(content, encoding="Windows-1252")["note"] == ["5 € \u2013 Œ"]


def test_decimal_commas_in_every_cell_need_the_separator():
    config = {"header": ["a", "b"], "decimal": ","}
    with pytest.raises(BadTable, match=r"config\.separator"):
        read("1,5;2,5\n3,5;4,5\n", **config)
    assert read(separator=";", **config) == {"a": [1.5, 3.5], "b": [2.5, 4.5]}


def test_no_row_is_taken_for_a_comment_or_a_quotation():
    content = 'note,n\n#1,1\n\'t Hooft,2\nJames\',3\n5" nail,4\n"two\nlines, ""quoted""",5\n'
    assert read(content)["note"] == ["#1", "'t Hooft", "James'", '5" nail', 'two\nlines, "quoted"']


def test_notes_of_many_lines_do_not_hide_the_separator():
    note = "a, b, c, d\n" * 5000
    assert read("n;note\n" + f'1;"{note}"\n' * 3)["note"] == [note.strip()] * 3


def test_a_table_may_have_one_column_or_very_many():
    assert read("age\n1\n2\n") == {"age": [1, 2]}
    names = [f"gene{i}" for i in range(1100)]
    assert read(",".join(names) + "\n" + ",".join(["1"] * 1100)) == {name: [1] for name in names}


@pytest.mark.parametrize(
    ("cells", "config", "expected"),
    [
        ([".5", "1e3", "+2", "007", "NaN"], {}, [0.5, 1000, 2, 7, None]),
        (["0.1234567890123456789", "1704153600123"], {}, [0.1234567890123456789, 1704153600123]),
        (["TRUE", "false", ""], {}, [1, 0, None]),
        (["yes", "no"], {}, ["yes", "no"]),
        (["F", "F"], {}, ["F", "F"]),
        (["18_25", "26_35"], {}, ["18_25", "26_35"]),
        (["", ""], {}, [None, None]),
        (["01067", "8001", "-9.0"], {"textColumns": ["X"], "missing": [-9]}, ["01067", "8001", None]),
        (["1.286,25", "250.000", "3"], {"decimal": ",", "thousands": "."}, [1286.25, 250000, 3]),
        (["1\u202f286.5", "12"], {"thousands": " "}, [1286.5, 12]),
        (["99,9", "1,5"], {"decimal": ",", "missing": [99.9]}, [None, 1.5]),
        (["2024-01-02", "2024-01-02T03:00+02:00", ""], {}, [JANUARY_2, JANUARY_2 + 3600, None]),
        (["2024-01-02", "1900-01-01 00:00:00"], {"missing": ["1900-01-01"]}, [JANUARY_2, None]),
        (["02/01/2024"], {"dateFormat": "%d/%m/%Y"}, [JANUARY_2]),
        (["1/2/2024"], {"dateFormat": "%m/%d/%Y"}, [JANUARY_2]),
        (["20240102"], {"dateFormat": "%Y%m%d"}, [JANUARY_2]),
        (["123456"], {"dateFormat": "%Y%m%d"}, [123456]),
    ],
)
def test_a_columns_type_follows_from_its_cells_and_the_settings(cells, config, expected):
    assert column(cells, **config) == expected


@pytest.mark.parametrize(
    ("cells", "config"),
    [
        (["1", "?", "?", "?"], {}),
        (["1,5", "2"], {}),
        (["1.234", "2,5"], {"decimal": ","}),
        (["1.5", "2,5"], {"decimal": ",", "thousands": "."}),
        (["01/02/2024", "03/04/2024"], {}),
        (["2 Jan 2024"], {}),
    ],
)
def test_values_that_cannot_be_read_stay_text(cells, config):
    assert column(cells, **config) == cells


@pytest.mark.parametrize("late", ["pending", "18_25", "0x10", "1e", "+-1"])
def test_text_that_comes_after_every_sample_is_kept(late):
    assert column(["1.50"] * 30_000 + [late]) == ["1.50"] * 30_000 + [late]


def test_times_do_not_depend_on_the_machines_zone(monkeypatch):
    file = parquet("SELECT DATE '2024-01-02' a, TIMESTAMPTZ '2024-01-02 01:00:00+01' b, '2024-01-02 00:00' c")
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        table = read(file=file)
    time.tzset()
    assert table == {"a": [JANUARY_2], "b": [JANUARY_2], "c": [JANUARY_2]}


def test_parquet_follows_the_same_settings(given):
    file = parquet(
        """FROM (VALUES
            (63, 1.5::FLOAT, 2.25::DECIMAL(4, 2), true, ' a ', '7', 8001::DOUBLE, DATE '2024-01-02', [1], 0),
            (-9, 99.9, -9, NULL, '?', '?', 'nan', '1900-01-01', [2], 1),
            (NULL, NULL, NULL, false, NULL, '', NULL, NULL, NULL, 2)
        ) t(Alter, "x""y", fixed, flag, word, digits, postcode, day, nested, __index_level_0__)"""
    )
    missing = ["?", -9, 99.9, "1900-01-01"]
    assert read(file=file, missing=missing, rename={"alter": "age"}, textColumns=["postcode"]) == {
        "age": [63, None, None],
        'x"y': [1.5, None, None],
        "fixed": [2.25, None, None],
        "flag": [1, None, 0],
        "word": ["a", None, None],
        "digits": [7, None, None],
        "postcode": ["8001", None, None],
        "day": [JANUARY_2, None, None],
    }
    assert 'column "nested" is left out' in given.pop()


@pytest.mark.parametrize(
    "file", ["*.csv", "[ab].csv", 'it\'s "here"?.csv', "age=1/a.gz", "http://localhost/a"]
)
def test_a_path_is_only_a_path(file):
    Path("a.csv").write_text("other\n1\n")
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    assert read(CLEAN, file=file) == EXPECTED


@pytest.mark.parametrize(
    ("content", "config", "notice"),
    [
        ("," + CLEAN.replace("\n", "\n0,", 3), {}, "a column that has no name is left out"),
        (CLEAN, {"testfile": "b.csv"}, "config.testfile; did you mean testFile?"),
        (CLEAN, {"text_columns": []}, "did you mean textColumns?"),
        (CLEAN, {"Missing": ["?"]}, "did you mean missing?"),
        (CLEAN, {"textColumns": ["zip"]}, 'no column "zip", which config.textColumns names'),
        (CLEAN, {"rename": {"Altr": "years"}}, 'no column "Altr", which config.rename names'),
    ],
)
def test_whatever_is_filled_in_or_passed_over_gets_a_notice(given, content, config, notice):
    assert read(content, **config) == EXPECTED
    assert notice in given.pop()


def test_a_padded_note_and_a_short_year_get_a_notice(given):
    read("a,b,c\nx,1,2\n1 row exported,,\n", dateFormat="%d.%m.%y")
    assert "the last row has only one cell" in given.pop()
    assert "read as 2000 to 2068" in given.pop()


def test_a_row_of_totals_gets_a_notice(given):
    read("id,days\na,1\nb,5\nc,2\nd,4\nTotal,12\n")
    assert "the last row seems to hold totals" in given.pop()


MANY = "name,n,m\n" + "Ann,1,2\n" * 30_000
REFUSED = {
    "no header": ("SECRET,63\nBob,41\n", {}, "config.header"),
    "no header, and dates": ("SECRET,01/02/1961\nBob,03/04/1983\n", {}, "config.header"),
    "no header, and only text": ("SECRET,asthma\nBob,gout\n", {}, "config.header"),
    "no header, and a site's mark": ("SECRET,refused\nBob,41\n", {"missing": "refused"}, "config.header"),
    "no header, and a sparse first row": ("SECRET,,\nBob,41,2\nCy,3,4\n", {}, "config.header"),
    "too many names": ("SECRET,1\n", {"header": ["a", "b", "c"]}, "config.header has 3 names"),
    "too few names": ("SECRET,1,2\n", {"header": ["a", "b"]}, "more cells than config.header"),
    "other names": ("SECRET,b\nBob,1\n", {"header": ["x", "y"]}, "config.rename"),
    "duplicate names": ("age,x,AGE\n1,SECRET,2\n", {}, "columns 1 and 3 have the same name"),
    "renamed to a duplicate": ("a,b\n1,SECRET\n", {"rename": {"a": "B"}}, "change config.rename"),
    "a short row": (CLEAN.replace("Bern,", "SECRET"), {}, "same number of cells"),
    "a short row and no header": ("1,2\nSECRET,2,3\n4,5,6\n", {"header": list("abc")}, "number of cells"),
    "a wider table below": ("a,b\n" + "1,SECRET\n" * 50 + "a,b,c\n" + "1,2,3\n" * 9, {}, "number of cells"),
    "a header that is a cell short": ("a,b,c\nSECRET,F,pos,NA\n" + "B,M,neg,0\n" * 9, {}, "number of cells"),
    "utf-8 for windows-1252": (
        "a,b\nSECRET,1\n".encode("utf-8-sig"),
        {"encoding": "cp1252"},
        "config.encoding",
    ),
    "spaces as separators": ("age chol\n63 233\n", {}, "config.separator"),
    "a long row": ("a,b\n1,2\n3,4\n5,SECRET,6\n", {}, "same number of cells"),
    "a late long row": (MANY + "SECRET,1,2,3\n", {}, "line 30002 .* number of cells"),
    "a note below": (CLEAN + "Made by SECRET\n", {}, "same number of cells"),
    "an open quote": ('a,b\n1,"SECRET\n2,x\n3,y\n', {}, "same number of cells"),
    "a stray quote": ('a,b\n1,"SECRET" x\n2,y\n', {}, "same number of cells"),
    "unset decimal commas": ("a;b\n1,5;2,5\n3,5;4,5\n", {}, r"config\.(decimal|separator)"),
    "an unknown separator": ("a b\nSECRET 1\n", {}, "config.separator"),
    "a late byte of latin-1": ((MANY + "SECRETü,1,2\n").encode("latin-1"), {}, "config.encoding"),
    "utf-16": ("a,b\nSECRET,1\n".encode("utf-16"), {}, "config.encoding"),
    "a workbook": (b"PK\x03\x04SECRET", {}, "Excel workbook.*config.file"),
    "a damaged Parquet file": (b"PAR1SECRET" * 9, {}, "damaged"),
    "nothing": ("", {}, "empty"),
    "only separators": (";;\n;;\n", {}, "empty"),
    "only a header": ("a,b\n,\n", {}, "no rows"),
    "only the given header": ("a,b\n", {"header": ["a", "b"]}, "no rows"),
    "no file": (None, {}, "No such file.*config.file.*relative path starts at"),
}


@pytest.mark.parametrize("what", REFUSED)
def test_an_unusable_file_is_refused_without_quoting_a_cell(what):
    content, config, cause = REFUSED[what]
    with pytest.raises(BadTable, match=rf"^site\.csv: .*{cause}") as caught:
        read(content, **config)
    assert "SECRET" not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_header_that_looks_like_data_can_be_confirmed():
    assert read("name,2024\nAnn,1\n", header=["name", 2024]) == {"name": ["Ann"], "2024": [1]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"file": None}, "config.file is not set"),
        ({"missing": [False]}, "config.missing must be .* put quotes"),
        ({"decimal": ";"}, "config.decimal must be"),
        ({"thousands": "."}, "config.thousands and config.decimal"),
        ({"encoding": "ansi-ish"}, "config.encoding must be"),
        ({"header": True}, "config.header must be the list"),
        ({"rename": ["a"]}, "config.rename must be"),
        ({"rename": {"age": ""}}, "config.rename has an empty name"),
        ({"dateFormat": "DD.MM.YYYY"}, "config.dateFormat must be"),
        ({"dateFormat": "%d.%d.%Y"}, "config.dateFormat must be"),
        ({"testFraction": 20}, "config.testFraction must be"),
        ({"testFraction": 0.01}, "leaves no row of site.csv for testing"),
        ({"testFraction": 0.2, "testFile": "b.csv"}, "both testFile and testFraction"),
    ],
)
def test_an_unusable_setting_is_named(config, message):
    Path("site.csv").write_text(CLEAN)
    with pytest.raises(BadTable, match=message):
        read(**config)


def test_the_test_file_is_read_with_the_same_settings():
    Path("test.csv").write_text("age\n?\n5\n")
    assert lists(learner(CLEAN, testFile="test.csv", missing=["?"]).test_table()) == {"age": [None, 5]}
    assert learner(CLEAN).test_table() is None
    with pytest.raises(BadTable, match=r"^absent\.csv: .*config\.testFile"):
        learner(testFile="absent.csv").test_table()


def test_a_fraction_of_the_rows_is_held_out_by_the_seed_and_the_site():
    content = "n,word\n" + "".join(f"{n},w{n}\n" for n in range(100))
    site = learner(content, testFraction=0.25)
    train = lists(site.table())
    test = lists(site.test_table())
    assert len(test["n"]) == 25
    assert sorted(train["n"] + test["n"]) == list(range(100))
    assert test["word"] == [f"w{n:.0f}" for n in test["n"]]
    assert lists(learner(testFraction=0.25).test_table()) == test
    assert lists(learner(testFraction=0.25, seed=1).test_table()) != test
    assert lists(learner(testFraction=0.25, name="bern").test_table()) != test


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(BadTable, match="install fedkeel with the extra tables"):
        read(CLEAN)


def test_reading_needs_no_home_and_no_pandas_and_leaves_no_file(tmp_path):
    Path("site.csv").write_text(CLEAN)
    parquet("SELECT 'a' word, now() AS time")
    program = """if True:
        import sys
        sys.modules.update(pandas=None, pyarrow=None, pytz=None)
        from fedkeel import Site
        from fedkeel.learning.table import build
        for file in ("site.csv", "site.parquet"):
            print(*build(Site(name="a", config={"file": file})).table())
    """
    environment = os.environ | {"HOME": str(tmp_path / "absent")}
    shown = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert shown == "age ward chol\nword time\n"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["site.csv", "site.parquet"]


@pytest.mark.skipif(not HEART.exists(), reason="needs ../shared")
@pytest.mark.parametrize("hospital", ["cleveland", "hungarian", "switzerland", "va"])
def test_the_heart_files_are_read_as_pandas_reads_them(hospital):
    file = str(HEART / f"processed.{hospital}.data")
    names = list("abcdefghijklmn")
    table = learner(file=file, header=names, missing=["?"]).table()
    pd.testing.assert_frame_equal(
        pd.DataFrame(table), pd.read_csv(file, names=names, na_values="?", dtype=float)
    )
    with pytest.raises(BadTable, match=r"config\.header"):
        read(file=file, missing=["?"])


def test_the_manuals_example_prints_what_the_manual_shows(tmp_path):
    page = "docs/tables.md"
    assert [pages.run(pages.script(page), tmp_path)] == pages.blocks(page, "text")
