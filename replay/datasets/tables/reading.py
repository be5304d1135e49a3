"""Reads the named columns of a CSV, TSV or Parquet file, or of a data frame, a batch of rows at a time."""

import codecs
import csv
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ....runtime.errors import TroupeError, readable_size, suggestion

MOST_CELLS = 500_000_000  # in the named columns
MOST_BYTES = 8 * 10**9  # of a file of text
_DELIMITERS = ",;\t|"
_LINES_BEFORE_THE_HEADER, _BLOCK_BYTES, _BATCH_ROWS = 100, 2**20, 2**16


class Rows(NamedTuple):
    columns: Mapping[str, pa.Array]  # by the user's names; an empty cell is null
    numbers: np.ndarray  # of the rows, counted from 1 as a spreadsheet shows them


class Table(NamedTuple):
    name: str
    batches: Iterator[Rows]  # without the rows in which every cell is empty
    delimiter: str | None = None


def open_table(source: Any, names: Sequence[str], encoding: str | None) -> Table:
    if not isinstance(source, str | os.PathLike):
        return _checked(Table("the data frame", _frame_batches(source, names)), names)
    path = Path(source)
    if not path.is_file():
        raise TroupeError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        with pa.input_stream(path) as stream:  # This unpacks a file such as log.csv.gz.
            head = stream.read(_BLOCK_BYTES)
    except OSError as error:
        raise TroupeError(f"{path} cannot be read: {error}") from None
    if head.startswith(b"PAR1"):
        return _checked(Table(str(path), _parquet_batches(path, names)), names)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise TroupeError(f"{path} is a workbook or an archive. Save its table as CSV or Parquet.")
    if (size := path.stat().st_size) > MOST_BYTES:
        raise TroupeError(f"{path} has {readable_size(size)}, and the limit is {readable_size(MOST_BYTES)}. Split it.")
    try:
        encoding = codecs.lookup(encoding or json.detect_encoding(head)).name  # The latter reads a byte-order mark.
        text = head.decode(encoding, "replace")
    except LookupError:
        raise TroupeError(f"there is no encoding '{encoding}'. Try utf-8 or cp1252.") from None
    line, delimiter, header = _find_header(text, names, path)
    batches = _text_batches(path, encoding, line, delimiter, len(header), _places_of(names, header, str(path)))
    return _checked(Table(str(path), batches, delimiter), names)


def _checked(table: Table, names: Sequence[str]) -> Table:
    def batches() -> Iterator[Rows]:
        try:
            for rows in table.batches:
                if len(rows.numbers):
                    _check_size(int(rows.numbers[-1]), names, table.name)
                    yield rows
        except (pa.ArrowException, UnicodeError, OSError) as error:
            raise TroupeError(f"{table.name} cannot be read: {error}") from None

    return table._replace(batches=batches())


def _check_size(rows: int, names: Sequence[str], table: str) -> None:
    if rows * len(names) > MOST_CELLS:
        raise TroupeError(
            f"{table} is too large. The named columns may have {MOST_CELLS:,} cells, which is "
            f"{MOST_CELLS // len(names):,} rows of these {len(names)}. Import a part of it, or fewer columns."
        )


def _folded(name: object) -> str:
    return str(name).strip().lstrip("\ufeff").casefold()


def _find_header(text: str, names: Sequence[str], path: Path) -> tuple[int, str, list[str]]:
    """Returns the number, delimiter and cells of the first line that has all the names, or else the most of them."""
    lines, wanted = re.split("\r\n|\r|\n", text)[: _LINES_BEFORE_THE_HEADER + 1], set(map(_folded, names))
    readings = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines, start=1)
        for delimiter in _DELIMITERS
        if len(line) <= csv.field_size_limit()
    ]
    if not text.strip() or not readings:
        raise TroupeError(f"{path} holds no table.")
    return max(readings, key=lambda each: (len(wanted & set(map(_folded, each[2]))), len(each[2]) > 1))


def _places_of(names: Sequence[str], header: Sequence[object], table: str) -> dict[str, int]:
    """Finds each name among the header's cells. Letter case counts only where it tells two columns apart."""
    places, known = {}, [str(cell).strip() for cell in header]
    for name in names:
        found = [place for place, cell in enumerate(known) if cell == name]
        found = found or [place for place, cell in enumerate(known) if _folded(cell) == _folded(name)]
        if len(found) > 1:
            raise TroupeError(f"{table} has {len(found)} columns named '{name}'. Rename all but one.")
        if not found:
            if "\ufffd" in "".join(known):
                raise TroupeError(f"{table} has no column '{name}', and is not UTF-8. Add --encoding, as in cp1252.")
            raise TroupeError(f"{table} has no column '{name}'.{suggestion(name, filter(None, known))}")
        places[name] = found[0]
    return places


def _text_batches(
    path: Path, encoding: str, header_line: int, delimiter: str, width: int, places: Mapping[str, int]
) -> Iterator[Rows]:
    ragged: list[Any] = []
    blank: list[int] = []  # the numbers of rows with too few or too many cells, all of them empty

    def on_ragged(row: Any) -> str:
        is_blank = not row.text.strip(f' \t"{delimiter}')
        (blank if is_blank else ragged).append(row.number if is_blank else row)
        return "skip" if is_blank else "error"

    columns, count = [str(place) for place in range(width)], 0
    encoding = "utf8" if encoding.startswith("utf-8") else encoding
    options = (
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=_BLOCK_BYTES, skip_rows=header_line, column_names=columns, encoding=encoding
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=on_ragged
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.string()), check_utf8=False),
    )
    try:
        with pyarrow.csv.open_csv(path, *options) as reader:
            for batch in reader:
                numbers = np.arange(count, count := count + len(batch)) + header_line + 1
                numbers += np.searchsorted(np.array(blank, int) - np.arange(len(blank)), numbers, "right")
                yield _rows_of(batch.columns, places, numbers)
    except pa.ArrowInvalid:
        if not ragged:
            raise
        hint = " A number with a decimal comma needs quotes around it." if delimiter == "," else ""
        found, row = ragged[0].actual_columns, ragged[0].number
        raise TroupeError(
            f"{path}, row {row}: it has {found} cells, but the header has {width}.{hint if found > width else ''}"
        ) from None


def _parquet_batches(path: Path, names: Sequence[str]) -> Iterator[Rows]:
    with pyarrow.parquet.ParquetFile(path) as file:
        _check_size(file.metadata.num_rows, names, str(path))
        header = file.schema_arrow.names
        own = {name: header[place] for name, place in _places_of(names, header, str(path)).items()}
        batches = file.iter_batches(_BATCH_ROWS, columns=list(set(own.values())), use_threads=False)
        yield from _numbered(batches, own)


def _frame_batches(frame: Any, names: Sequence[str]) -> Iterator[Rows]:
    """Takes a frame of pandas or Polars, a table of Arrow, or a dict of columns. It converts only the named ones."""
    header = list(
        frame if isinstance(frame, Mapping) else getattr(frame, "column_names", getattr(frame, "columns", ()))
    )
    if not header:
        raise TroupeError(f"a table is a file's path, a data frame or a dict of columns, not {type(frame).__name__}.")
    columns = {}
    for name, place in _places_of(names, header, "the data frame").items():
        try:
            columns[name] = pa.table({name: frame[header[place]]}).column(0)
        except (pa.ArrowInvalid, pa.ArrowTypeError):  # It mixes numbers and text, so it is read as a file's cells are.
            columns[name] = pa.array([None if cell is None else str(cell) for cell in frame[header[place]]])
    table = pa.table(columns)
    _check_size(len(table), names, "the data frame")
    yield from _numbered(iter(table.to_batches(_BATCH_ROWS)), {name: name for name in names})


def _numbered(batches: Iterator[pa.RecordBatch], own_names: Mapping[str, str]) -> Iterator[Rows]:
    count = 0
    for batch in batches:
        places = {name: batch.schema.get_field_index(own) for name, own in own_names.items()}
        yield _rows_of(batch.columns, places, np.arange(count, count := count + len(batch)) + 1)


def _rows_of(columns: Sequence[pa.Array], places: Mapping[str, int], numbers: np.ndarray) -> Rows:
    named = {name: _trimmed(columns[place]) for name, place in places.items()}
    if not all(cells.null_count for cells in named.values()):
        return Rows(named, numbers)
    is_filled = np.any([np.asarray(_trimmed(cells).is_valid()) for cells in columns], axis=0)
    return Rows({name: cells.filter(is_filled) for name, cells in named.items()}, numbers[is_filled])


def _trimmed(cells: pa.Array) -> pa.Array:
    """Returns plain cells, without the spaces around text, and null where they are empty or NaN."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if pa.types.is_floating(cells.type):
        return pc.if_else(pc.is_nan(cells), None, cells)
    if cells.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return cells
    text = pc.ascii_trim(cells.cast(pa.string()), ' \t"')
    return pc.if_else(pc.equal(text, ""), None, text)
