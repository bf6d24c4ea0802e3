"""How far a workbook's sheets reach. The reader allots the whole rectangle, and aborts if it cannot."""

import re
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat

from npm_toolkit.io.text import check_unpacked_size

# A full sheet of 1,048,576 rows may have 47 columns.
MAX_SHEET_CELLS = 50_000_000
# Past this many cells, a sheet with under one in a thousand filled has a stray cell, not a table.
_MAX_BARE_CELLS = 5_000_000
_MAX_CELLS_PER_VALUE = 1000
_REFERENCE = re.compile(r"([A-Za-z]{1,7})(\d+)")


@dataclass
class _Extent:
    """Follows a sheet's XML, and counts rows and columns from 1."""

    path: Path
    row: int = 0
    column: int = 0
    row_repeats: int = 1
    height: int = 0
    width: int = 0
    filled: int = 0
    farthest: tuple[int, int] = (0, 0)

    def excel_element(self, tag: str, attributes: dict[str, str]) -> None:
        tag = tag.rpartition(":")[2]
        if tag == "c":
            if match := _REFERENCE.fullmatch(attributes.get("r", "")):
                self.row, self.column = int(match[2]), _column_number(match[1])
            else:
                self.column += 1
        elif tag in ("v", "is"):
            self._fill(1)
        elif tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0

    def ods_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self.refuse_stray_cell()
            self.row = self.height = self.width = self.filled = 0
        elif tag == "table:table-row":
            self.row_repeats = int(attributes.get("table:number-rows-repeated", 1))
            self.row, self.column = self.row + self.row_repeats, 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            repeats = int(attributes.get("table:number-columns-repeated", 1))
            self.column += repeats
            if "office:value-type" in attributes:
                self._fill(repeats * self.row_repeats)

    def refuse_stray_cell(self) -> None:
        if self.height * self.width > max(_MAX_BARE_CELLS, _MAX_CELLS_PER_VALUE * self.filled):
            raise self._error(f"of which only {self.filled:,} are filled")

    def _fill(self, count: int) -> None:
        self.filled += count
        if self.row > self.height or self.column > self.width:
            self.height, self.width = max(self.height, self.row), max(self.width, self.column)
            self.farthest = (self.row, self.column)
            if self.height * self.width > MAX_SHEET_CELLS:
                raise self._error(f"and the most is {MAX_SHEET_CELLS:,}")

    def _error(self, fault: str) -> ValueError:
        row, column = self.farthest
        return ValueError(
            f"{self.path}: cell {_column_letters(column)}{row} stretches a sheet to "
            f"{self.height * self.width:,} cells, {fault}. Delete the cell if it is a stray, "
            "or save the table as CSV."
        )


def check_extent(path: Path, sheet: str | None) -> None:
    """Refuse a workbook in which a sheet that would be loaded is too large."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(path, sum(member.file_size for member in archive.infolist()))
        is_ods = path.suffix.lower() == ".ods"
        for part in ["content.xml"] if is_ods else _sheet_parts(archive, sheet):
            extent, parser = _Extent(path), expat.ParserCreate()
            parser.StartElementHandler = extent.ods_element if is_ods else extent.excel_element
            with archive.open(part) as stream:
                parser.ParseFile(stream)
            extent.refuse_stray_cell()


def _sheet_parts(archive: zipfile.ZipFile, sheet: str | None) -> list[str]:
    parts = {name.lower(): name for name in archive.namelist()}
    links = ElementTree.fromstring(archive.read(parts["xl/_rels/workbook.xml.rels"]))
    targets = {link.get("Id"): link.get("Target", "").lstrip("/").removeprefix("xl/") for link in links}
    return [
        parts[f"xl/{targets[value]}".lower()]
        for entry in ElementTree.fromstring(archive.read(parts["xl/workbook.xml"])).iterfind(".//{*}sheet")
        for key, value in entry.items()
        if key.endswith("}id") and value and sheet in (None, entry.get("name"))
    ]


@cache
def _column_number(letters: str) -> int:
    return 26 * _column_number(letters[:-1]) + ord(letters[-1].upper()) - ord("A") + 1 if letters else 0


def _column_letters(number: int) -> str:
    return _column_letters((number - 1) // 26) + chr(ord("A") + (number - 1) % 26) if number > 0 else ""
