"""A table of logs gives one dataset however it was saved, or a message that names the cause."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from kit import train_small

from troupe.cli.main import main
from troupe.experiments import import_table, load_policy
from troupe.replay.datasets.loading import load_dataset

CLEAN = """day,soc,price,power,profit,done
1,0.5,1040.25,2,-1.5,0
1,0.75,80,-1,3,0
1,0.25,90.5,0,0.125,0
2,0.125,70,1,-2,0
2,0.625,1100,-2,4.5,1
"""
HEADER, *ROWS = CLEAN.splitlines()
COLUMNS = {"observations": ["soc", "price"], "actions": "power", "reward": "profit", "episode": "day"}
COLUMNS |= {"terminated": "done"}
EXPECTED = {
    "observations": [[0.5, 1040.25], [0.75, 80], [0.125, 70], [0.625, 1100]],
    "next_observations": [[0.75, 80], [0.25, 90.5], [0.625, 1100], [0.625, 1100]],
    "actions": [[2], [-1], [1], [-2]],
    "rewards": [-1.5, 3, -2, 4.5],
    "terminations": [False, False, False, True],
    "truncations": [False, True, False, False],
    "format_version": 1,
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def lines(*each):
    return "\n".join(each) + "\n"


def arrays_of(path):
    with np.load(path) as arrays:
        return {name: arrays[name].tolist() for name in arrays}


def imported(content, name="log.csv", **changes):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return arrays_of(import_table(name, "log.npz", **COLUMNS | changes))


def test_a_table_becomes_a_dataset_that_trains_and_the_command_says_what_it_read(capsys):
    Path("log.csv").write_text(CLEAN)
    words = "import log.csv --observations soc price --actions power --reward profit --episode day --terminated done"
    assert main([*words.split(), "--out", "log.npz"]) == 0
    assert arrays_of("log.npz") == EXPECTED
    report = " ".join(capsys.readouterr().out.split())
    for fact in ("episodes: 2, of which 1 terminated", "returns: 2 on average", "power action quantity -2 to 2"):
        assert fact in report
    assert load_policy(train_small("iql", env=None, dataset="log.npz", steps=10))([0.5, 80]).shape == (1,)


SAVED = {
    "semicolons and decimal commas": GERMAN,
    "those with thousands": GERMAN.replace("1040", "1.040").replace("1100", "1.100"),
    "quoted thousands": CLEAN.replace("1040.25", '"1,040.25"').replace("1100", '"1,100"'),
    "tabs": CLEAN.replace(",", "\t"),
    "a title": lines("Battery, site 4", "exported on Monday", "", HEADER, *ROWS),
    "Excel's line for the delimiter": "sep=;\n" + GERMAN,
    "empty rows": lines(HEADER, "", ROWS[0], ",,,,,", *ROWS[1:], "  ", ""),
    "capitals": lines(HEADER.upper(), *ROWS),
    "a byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows": CLEAN.replace("\n", "\r\n"),
    "an old Mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "interleaved": lines(HEADER, *(ROWS[place] for place in (3, 0, 1, 4, 2))),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": lines(*(",".join(f'"{cell}"' for cell in line.split(",")) for line in (HEADER, *ROWS))),
    "words for truth": CLEAN.replace(",0\n", ",False\n").replace(",1\n", ",TRUE\n"),
    "German words for truth": GERMAN.replace(";0\n", ";FALSCH\n").replace(";1\n", ";WAHR\n"),
    "other columns": lines(f"note,{HEADER},", *(f'"a,\nb",{row},' for row in ROWS)),
    "another code page": lines(f"note,{HEADER}", *(f"grün,{row}" for row in ROWS)).encode("cp1252"),
    "dates as episodes": lines(HEADER, *(f"2026-01-0{row}" for row in ROWS)),
    "an unfinished last row": CLEAN.replace("90.5,0,0.125", "90.5,,"),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_ordinary_way_of_saving_gives_the_same_dataset(way):
    assert imported(SAVED[way]) == EXPECTED


def test_so_do_a_packed_file_parquet_a_frame_and_a_dict():
    assert imported(gzip.compress(CLEAN.encode()), "log.csv.gz") == EXPECTED
    (frame := pd.read_csv("log.csv.gz")).to_parquet("log.parquet")
    for place, table in enumerate(["log.parquet", frame, frame.convert_dtypes(), frame.to_dict("list")]):
        assert arrays_of(import_table(table, f"{place}.npz", **COLUMNS)) == EXPECTED


FAULTS = {
    "row 3, column 'price': the cell is empty": CLEAN.replace(",80,", ",,"),
    "row 5, column 'price': 'n/a' is not a number": "title\n\n" + CLEAN.replace(",80,", ",n/a,"),
    "row 4, column 'price': 'inf' is not a finite": lines(HEADER, " ", *ROWS).replace(",80,", ",inf,"),
    "row 2, column 'price': '1.040' may have decimals or thousands": GERMAN.replace("1040,25", "1.040"),
    "row 6, column 'done': it must be true or false": CLEAN.replace("4.5,1", "4.5,2"),
    "row 5, column 'day': the cell is empty": CLEAN.replace("2,0.125", ",0.125"),
    "row 2: it has 7 cells": CLEAN.replace("0.5,", "0,5,", 1),
    "no column 'price'. Did you mean prize": CLEAN.replace("price", "prize"),
    "2 columns named 'soc'": lines(f"{HEADER},soc", *(f"{row},0" for row in ROWS)),
    "has no rows": lines(HEADER),
    "holds no table": "",
    "workbook": b"PK\x03\x04 and so on",
    "cannot be read": b"PAR1 cut short",
    "every episode has one row": lines(HEADER, ROWS[0], ROWS[3]),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_is_named_with_its_row_and_column(words, refused):
    with refused(words):
        imported(FAULTS[words])
    assert [path.name for path in Path().iterdir()] == ["log.csv"]


def test_naming_the_decimal_mark_settles_a_doubt():
    assert imported(GERMAN.replace("1040,25", "1.040"), decimal=",")["observations"][0] == [0.5, 1040]


def test_whole_numbers_are_quantities_unless_they_are_declared_as_categories():
    table = {"mode": ["Eco", "boost", "eco", "off"], "heat": [1, 2, 3, 4], "gear": [3, 1, 2, 1]}
    columns = {"observations": ["mode", "heat"], "actions": "gear"}
    found = import_table(table, "a.npz", **columns, categories=["mode", "gear"])
    assert "0 = boost, 1 = eco, 2 = off" in str(found) and found.returns is None
    spec = load_dataset("a.npz", None, None, for_cloning=True).spec
    assert str(spec.action) == "Discrete(3, start=1)" and str(spec.observation["categories"]) == "Discrete(3)"
    import_table(table, "b.npz", **columns, categories="mode")
    assert load_dataset("b.npz", None, None, for_cloning=True).spec.action.is_continuous


def test_no_file_is_overwritten_and_a_table_past_the_limit_is_refused(refused, monkeypatch):
    imported(CLEAN)
    with refused("never overwritten"):
        imported(GERMAN.replace("80", "81"))
    assert arrays_of("log.npz") == EXPECTED
    monkeypatch.setattr("troupe.replay.datasets.tables.reading.MOST_CELLS", 20)
    with refused("too large"):
        import_table("log.csv", "other.npz", **COLUMNS)
