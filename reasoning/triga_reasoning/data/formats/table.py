"""CSV and TSV, as spreadsheets and people write them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any

from triga import UserError
from triga_reasoning.data.answers import answer_text
from triga_reasoning.data.cells import structure
from triga_reasoning.data.columns import STRUCTURED, BadRow, ReadOptions, among
from triga_reasoning.data.formats.textfile import open_text

_HEADER_WITHIN = 100
"""The number of lines at the top of a table in which its header is looked for."""
_TOTAL = re.compile(r"((grand|sub)[ -]?)?totals?|sum|average|mean|count|summe|gesamt|totaal|合计|总计", re.IGNORECASE)
_FIGURE = re.compile(r"[^\w]*[\d\s.,']+[^\w]*|=\w+\(.*\)")
_NO_VALUE = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|#+)|n/a|nan", re.IGNORECASE)
_FLOAT = re.compile(r"-?\d+\.0|-?\d(\.\d+)?(E[-+]?\d\d?|e[-+]\d\d)")
"""A float as programs write one. Another form, such as 2e-1, may be about Euler's number."""
_DECIMAL_COMMA = re.compile(r"-?(\d+|[1-9]\d{0,2}([.\s]\d{3})+)(,\d+)?")
_DECIMAL_POINT = re.compile(r"-?\d*\.(?!\d{3}$)\d+")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def rows(file: Path, options: ReadOptions) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the rows below the header, each with its first line."""
    csv.field_size_limit(2**31 - 1)  # the limit is on a row, in every format alike
    if not any(line.strip() for line in _lines(file)):
        return
    top, separator = _header(file, options)
    # Plain TSV has no quoting, so a cell may begin with a quotation.
    read_records = partial(_records, file, top, separator, quoted=separator != "\t" or _has_sound_quotes(file, top))
    records = read_records()
    _, header = next(records)
    answers = set(filter(options.is_answer, header))
    needed = answers | set(filter(options.is_question, header))
    structured = answers | {name for name in header if among(name, STRUCTURED)}
    if options.decimal_comma is None:
        given = (
            (line, cell)
            for line, cells in itertools.islice(read_records(), 1, None)
            for name, cell in zip(header, cells, strict=False)
            if name in answers and not _is_total(cells)
        )
        _doubt_commas(file, given, separator)
    # Some exports end every row but the header with a separator.
    first = list(itertools.islice(records, 1))
    width = max([len(header), *(len(cells) for _, cells in first)])
    for line, cells in itertools.chain(first, records):
        if cells == header or (
            _is_total(cells) and not options.is_raw
        ):  # A header comes again in files that were joined.
            continue
        row: dict[str, Any] = {}
        try:
            if len(cells) > width or any(cells[len(header) :]):
                raise BadRow(f"has {len(cells)} cells under {len(header)} names. Quote any that holds {separator!r}.")
            for name, cell in zip(header, cells + [""] * len(header), strict=False):
                if name and row.setdefault(name, cell) != cell and name in needed:
                    raise BadRow(f"has different values in two columns called {name}. Rename one.")
            row |= {name: _answer(row[name], options.decimal_comma) for name in answers}
        except BadRow as fault:
            raise UserError(f"{file}:{line} {fault}") from None
        yield line, row | {name: structure(row[name]) for name in structured}


def _lines(file: Path, start: int = 0, stop: int | None = None) -> Iterator[str]:
    with open_text(str(file)) as stream:
        yield from itertools.islice(stream, start, stop)


def _header(file: Path, options: ReadOptions) -> tuple[int, str]:
    """Return the index of the first line that names a question and an answer, or else a question, and its separator."""
    separators = ",;\t|" if file.suffix.lower() == ".csv" else "\t,;|"
    found = []
    for index, line in enumerate(_lines(file, 0, _HEADER_WITHIN)):
        for separator in separators:
            names = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if any(map(options.is_question, names)):
                if any(map(options.is_answer, names)):
                    return index, separator
                found.append((len(names) == 1, index, separator))
    if found:
        return min(found, key=lambda header: header[0])[1:]
    number, first = next((number, line.strip()) for number, line in enumerate(_lines(file), 1) if line.strip())
    if options.is_raw:
        return number - 1, max(separators, key=first.count)
    raise UserError(
        f"{file}:{number} is not a header with a column called {options.question_key or 'question'}, nor is a line "
        f"below it: {first[:120]!r}. Add one, or name the columns with data.question_key and data.answer_key."
    )


def _records(file: Path, top: int, separator: str, *, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line and the cells of each row from `top` on that is not empty."""
    quote = '"' if quoted else None
    reader = csv.reader(_lines(file, top), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    line = top + 1
    try:
        for cells in reader:
            if any(cells := [cell.strip().removeprefix("\ufeff") for cell in cells]):
                yield line, cells
            line = top + reader.line_num + 1
    except csv.Error:
        raise UserError(f'{file}:{line} has a stray ". Put quotes around the cell, and write "" inside it.') from None


def _has_sound_quotes(file: Path, top: int) -> bool:
    try:
        for _ in csv.reader(_lines(file, top), delimiter="\t", skipinitialspace=True, strict=True):
            pass
    except csv.Error:
        return False
    return True


def _is_total(cells: list[str]) -> bool:
    """Whether a row only sums up those above it: a word such as `Total`, and nothing else but figures."""
    labels = [cell for cell in cells if cell and not _FIGURE.fullmatch(cell)]
    has_figures = sum(map(bool, cells)) > len(labels)
    return has_figures and len(labels) == 1 and _TOTAL.fullmatch(labels[0].strip(" :")) is not None


def _doubt_commas(file: Path, answers: Iterable[tuple[int, str]], separator: str) -> None:
    """Stop if an answer may have a decimal comma, unless another has a decimal point.

    2,5 may be a number or a pair. In a file that commas separate, 1,000 is a thousand.
    """
    doubt = None
    for line, cell in answers:
        if _DECIMAL_POINT.fullmatch(cell):
            return
        if "," in cell and _DECIMAL_COMMA.fullmatch(cell) and not (separator == "," and _THOUSANDS.fullmatch(cell)):
            doubt = doubt or f"{file}:{line} has the answer {cell}."
    if doubt:
        raise UserError(f"{doubt} Is that a decimal comma? Set data.decimal_comma=true or false.")


def _answer(cell: str, decimal_comma: bool | None) -> str | None:
    if decimal_comma and _DECIMAL_COMMA.fullmatch(cell):
        return re.sub(r"[.\s]", "", cell).replace(",", ".")
    if _FLOAT.fullmatch(number := cell.replace(",", ".") if decimal_comma else cell):
        return answer_text(Decimal(number))
    return None if _NO_VALUE.fullmatch(cell) else cell
