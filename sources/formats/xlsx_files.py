"""Excel workbooks. A sheet is spooled as CSV, so that its cells are typed by the same rules."""

import csv
import datetime
import io
import warnings
import zipfile
from dataclasses import replace
from typing import Any

from shardmill.records.files import storage
from shardmill.schemas.errors import ShardmillError, listed, quoted, suggestion
from shardmill.schemas.spec.sections import Name
from shardmill.sources import unpacking
from shardmill.sources.format import Note, Piece, SourceFile, Workspace
from shardmill.sources.formats.csv_files import Csv
from shardmill.sources.text.options import TableOptions


class XlsxOptions(TableOptions):
    sheet: Name | None = None


class Xlsx(Csv):
    name = "xlsx"
    extensions = (".xlsx", ".xlsm")
    options = XlsxOptions
    is_zip = True

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"PK\3\4") and (b"[Content_Types].xml" in start or b"xl/" in start)

    def column_names(self, file: SourceFile, scratch: str) -> None:
        """Always None, since only reading all of a sheet's rows tells how wide it is."""

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        path = storage.unique(workspace.scratch, "sheet")
        try:
            with warnings.catch_warnings(action="ignore"):
                notes = _write_sheet(file, path)
        except ShardmillError:
            raise
        except Exception as error:  # openpyxl passes on whatever its parsers raise.
            if isinstance(error, OSError) and error.errno:
                raise
            raise file.error(f"this workbook can't be read: {error}. Save it again.") from None
        options = file.options.with_values(delimiter=",", encoding="utf-8", quote=True)
        return super().open(
            replace(file, path=path, options=options, notes=file.notes + notes), workspace
        )


def _write_sheet(file: SourceFile, path: str) -> tuple[Note, ...]:
    """Writes the chosen sheet to `path` as CSV, and returns notes on which sheet that was."""
    import openpyxl

    with storage.open_read(file.path) as source, storage.create(path) as copy:
        unpacked = sum(member.file_size for member in zipfile.ZipFile(source).infolist())
        unpacking.check_growth(file, unpacked, storage.size(file.path))
        values, formulas = (
            openpyxl.load_workbook(source, read_only=True, data_only=computed)
            for computed in (True, False)
        )
        name, notes = _sheet_name(values, file)
        sheets = values[name], formulas[name]
        for sheet in sheets:
            sheet.reset_dimensions()  # The size that a file declares is often wrong.
        width = max((_width(row) for row in sheets[1].values), default=0)
        with io.TextIOWrapper(copy, "utf-8", newline="") as text:
            writer = csv.writer(text, lineterminator="\n")
            for number, (row, written) in enumerate(
                zip(sheets[0].rows, sheets[1].rows, strict=True)
            ):
                for cell, source_cell in zip(row, written, strict=True):
                    if (
                        cell.value is None
                        and source_cell.data_type == "f"
                        and cell.data_type != "str"
                    ):
                        raise file.error(
                            f"the formula in {source_cell.coordinate} has no stored result. "
                            "Open the workbook in a spreadsheet program and save it again.",
                            number + 1,
                        )
                cells = [_text(cell) for cell in row[:width]]
                writer.writerow(cells + [""] * (width - len(cells)) if any(cells) else [])
    return notes


def _sheet_name(book: Any, file: SourceFile) -> tuple[str, tuple[Note, ...]]:
    names = [sheet.title for sheet in book.worksheets]
    if (wanted := file.options.own(XlsxOptions).sheet) is not None:
        if wanted not in names:
            raise file.error(f"it has no sheet {quoted(wanted)}. {suggestion(wanted, names)}")
        return wanted, ()
    visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    filled = [sheet.title for sheet in visible if any(map(_width, sheet.values))]
    tables = [name for name in filled if any(_width(row) > 1 for row in book[name].values)]
    if len(filled) > 1 and tables == [max(filled, key=lambda name: _height(book[name]))]:
        text = f"read the sheet {quoted(tables[0])}, the only one with several columns"
        return tables[0], (Note(f"{text}; `sheet` chooses another", warning=True),)
    if len(filled) > 1:
        raise file.error(f"it has the sheets {listed(filled)}. Choose one with `sheet`.")
    name = (filled or names)[0]
    return name, (Note(f"read the sheet {quoted(name)}"),) if len(names) > 1 else ()


def _height(sheet: Any) -> int:
    return sum(map(bool, map(_width, sheet.values)))


def _width(row: tuple[Any, ...]) -> int:
    return max((at + 1 for at, value in enumerate(row) if value is not None), default=0)


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        is_date = value.time() == datetime.time() and "h" not in cell.number_format.lower()
        return value.date().isoformat() if is_date else value.isoformat(" ")
    if isinstance(value, int) and not isinstance(value, bool) and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))  # A code shown with its leading zeros.
    return "" if value is None else str(value)
