"""Reads a table's cells as numbers or as labels. It never guesses whether a point or a comma marks decimals."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....environments.specs.spaces import finite_as_float32
from ....runtime.errors import TroupeError
from .reading import Rows, Table

# Spreadsheets write truth in their own language: here German, French, Spanish, Portuguese, Italian and Dutch.
TRUTH_WORDS = dict.fromkeys(["true", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar"], 1)
TRUTH_WORDS |= dict.fromkeys(["false", "no", "falsch", "faux", "falso", "onwaar"], 0)
_OTHER_MARK = {".": ",", ",": "."}
_DOUBTFUL = r"^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"  # 1,234 is a little above one, or above a thousand
_PLAIN = re.compile(r"[-+]?(?:[0-9]+([.,])?[0-9]*|([.,])[0-9]+)(?:[eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"([-+]?[1-9][0-9]{0,2}([.,' \xa0\u202f’])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)([.,])([0-9]*))?")


class Cell(NamedTuple):
    table: str
    row: int
    column: str

    def error(self, problem: str) -> TroupeError:
        return TroupeError(f"{self.table}, row {self.row}, column '{self.column}': {problem}")


class NumberReader:
    """Reads the numbers of a whole table, since one cell such as 0,5 settles what another such as 1,234 means."""

    def __init__(self, table: Table, decimal: str | None) -> None:
        self._table, self._decimal = table, decimal
        self._proven: set[str] = set()  # the marks that some cell uses for decimals beyond doubt
        self._grouping: set[str] = set()  # those that some cell uses for thousands beyond doubt
        self._doubts: dict[str, tuple[Cell, str]] = {}  # for each mark, the first cell in which it may mean either

    def read(self, rows: Rows, column: str) -> np.ndarray:
        """Returns a column as float32, with NaN where a cell is empty."""
        cells = rows.columns[column]

        def cell_at(place: int) -> Cell:
            return Cell(self._table.name, int(rows.numbers[place]), column)

        if cells.type == pa.string():
            numbers = self._read_plain(cells, rows, column)
            numbers = self._read_each(cells, rows, column) if numbers is None else numbers
        elif any(is_kind(cells.type) for is_kind in _NUMERIC_KINDS):
            numbers = cells.cast(pa.float64(), safe=False)
        else:
            raise cell_at(0).error(f"it holds {cells.type}, and not numbers.")
        values = numbers.to_numpy(zero_copy_only=False)
        if len(places := np.flatnonzero(~finite_as_float32(values) & np.asarray(cells.is_valid()))):
            raise cell_at(places[0]).error(f"'{cells[places[0]]}' is not a finite number.")
        return values.astype(np.float32)

    def mark_to_read_again_with(self) -> str | None:
        """Returns the mark for decimals, if a cell such as 1,040.25 has shown that one such as 1,100 was misread."""
        misread = (self._grouping - self._proven) & self._doubts.keys()
        return _OTHER_MARK[misread.pop()] if misread else None

    def check_nothing_is_in_doubt(self) -> None:
        """Call it after the last row. A point needs no proof in a table without semicolons or decimal commas."""
        for mark, (cell, text) in self._doubts.items():
            is_usual = mark == "." and self._table.delimiter != ";" and "," not in self._doubts
            if _OTHER_MARK[mark] in self._proven or not (mark in self._proven or is_usual):
                raise cell.error(
                    f"'{text}' may have decimals or thousands. Name the mark for decimals: --decimal . or --decimal ,"
                )

    def _read_plain(self, cells: pa.Array, rows: Rows, column: str) -> pa.Array | None:
        """Reads a column at once if it holds only plain numbers with one kind of mark, and otherwise returns None."""
        marked = {mark: found for mark in _OTHER_MARK if pc.any(found := pc.match_substring(cells, mark)).as_py()}
        if len(marked) > 1 or (self._decimal and _OTHER_MARK[self._decimal] in marked):
            return None
        try:
            numbers = (pc.replace_substring(cells, ",", ".") if "," in marked else cells).cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        for mark, has_it in marked.items():
            if not (self._decimal or (mark in self._proven and mark in self._doubts)):
                is_doubtful = pc.match_substring_regex(cells, _DOUBTFUL)
                if (place := pc.index(is_doubtful, True).as_py()) >= 0:
                    cell = Cell(self._table.name, int(rows.numbers[place]), column)
                    self._doubts.setdefault(mark, (cell, cells[place].as_py()))
                self._proven |= {mark} if pc.any(pc.and_not(has_it, is_doubtful)).as_py() else set()
        return numbers

    def _read_each(self, cells: pa.Array, rows: Rows, column: str) -> pa.Array:
        texts = (each and each.decode(errors="replace") for each in cells.cast(pa.binary()).to_pylist())
        places = (Cell(self._table.name, row, column) for row in rows.numbers.tolist())
        return pa.array([text and self._number(text, cell) for text, cell in zip(texts, places, strict=True)], "f8")

    def _number(self, text: str, cell: Cell) -> float:
        text = text.strip().replace("\u2212", "-")
        if text.lower() in TRUTH_WORDS:
            return float(TRUTH_WORDS[text.lower()])
        plain, grouped = _PLAIN.fullmatch(text), _GROUPED.fullmatch(text)
        if plain and grouped and not self._decimal:
            self._doubts.setdefault(grouped[2], (cell, text))
            return float(text.replace(",", "."))
        if grouped and grouped[2] != self._decimal:
            mark, digits = grouped[3], f"{grouped[1].replace(grouped[2], '')}.{grouped[4] or 0}"
            if grouped[2] in _OTHER_MARK:
                self._grouping.add(grouped[2])
                self._proven.add(_OTHER_MARK[grouped[2]])
        elif plain:
            mark, digits = plain[1] or plain[2], text.replace(",", ".")
        else:
            raise cell.error(f"'{text:.60}' is not a number. If the column holds categories, name it in --categories.")
        if mark and self._decimal and mark != self._decimal:
            raise cell.error(f"'{text}' does not have '{self._decimal}' before its decimals, as --decimal says.")
        self._proven |= {mark} if mark else set()
        return float(digits)


_NUMERIC_KINDS = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_null)


class LabelReader:
    """Gives each distinct label of a column a code, in the order in which they first occur."""

    def __init__(self, table: Table, ignores_case: bool) -> None:
        self._table, self._ignores_case = table, ignores_case
        self._codes: dict[str, int] = {}

    def read(self, rows: Rows, column: str) -> np.ndarray:
        """Returns the codes, with -1 where a cell is empty."""
        encoded = rows.columns[column].cast(pa.string()).dictionary_encode()
        try:
            labels = [each.casefold() if self._ignores_case else each for each in encoded.dictionary.to_pylist()]
        except UnicodeDecodeError:
            raise TroupeError(
                f"{self._table.name}: the column '{column}' is not UTF-8. Add --encoding, as in cp1252."
            ) from None
        codes = np.array([*(self._codes.setdefault(label, len(self._codes)) for label in labels), -1], np.int32)
        return codes[encoded.indices.fill_null(-1).to_numpy()]

    @property
    def labels(self) -> list[str]:
        return list(self._codes)


def ranks_of(labels: Sequence[str]) -> np.ndarray:
    """Returns each label's place in sorted order, which does not depend on the order of the table's rows."""

    def natural(place: int) -> tuple[list[str | int], str]:
        parts = re.split("([0-9]{1,100})", labels[place])
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], labels[place]

    return np.argsort(sorted(range(len(labels)), key=natural)).astype(np.int32)


def whole_numbers_in(labels: Sequence[str]) -> list[int] | None:
    """Returns the number that each label stands for, or None unless all are whole numbers or truth values."""
    found = [re.fullmatch("([-+]?[0-9]{1,7})([.,]0{0,2})?", str(TRUTH_WORDS.get(label, label))) for label in labels]
    return [int(each[1]) for each in found if each] if all(found) else None
