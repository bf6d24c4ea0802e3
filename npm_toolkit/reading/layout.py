"""What the caller says about a file. Each annotated field is a command-line flag, with its help."""

from dataclasses import dataclass
from typing import Annotated, Literal

Quotes = Literal["double", "backslash", "none"]


@dataclass(frozen=True)
class Layout:
    """How to read a table. A field left at its default is worked out from the file."""

    wide: Annotated[bool, "Ratings have a row for each user and a column for each item."] = False
    missing: Annotated[tuple[str, ...], "A mark for a missing rating. May be repeated."] = ()
    columns: Annotated[tuple[str, ...], "A long table's columns in order, by name or position: 2,1,3."] = ()
    id_column: Annotated[str | None, "A wide table's column of ids, by name or position, or none."] = None
    skip_columns: Annotated[tuple[str, ...], "Columns to leave out, by name or position: 1,age."] = ()
    header: Annotated[bool | None, "Whether the first row names the columns."] = None
    header_rows: Annotated[int | None, "The number of rows in the header. The first has the names."] = None
    skip_lines: Annotated[int | None, "The number of lines above the table."] = None
    separator: Annotated[str | None, "comma, semicolon, tab, space, pipe, or the characters."] = None
    quotes: Annotated[Quotes | None, 'A quote in a cell is "" (double), \\" or plain text (none).'] = None
    comments: Annotated[Literal["#", "%", "#%", "%#", "none"] | None, "What starts a comment line."] = None
    row_names: Annotated[bool | None, "Whether the header lacks the first column, as in R."] = None
    decimal: Annotated[Literal[".", ","] | None, "The decimal mark."] = None
    encoding: Annotated[str | None, "The text's encoding, such as cp1252, if it is not Unicode."] = None
    sheet: Annotated[str | None, "The workbook's sheet."] = None
    # Set by --epsilon. A private run stops where another goes on by what the cells suggest.
    private: bool = False

    @property
    def comment_marks(self) -> str:
        """The characters that may start a comment."""
        return "" if self.comments == "none" else self.comments or "#%"

    @property
    def column_names(self) -> list[str]:
        """The columns that --columns gives by name, and not by position."""
        return [name for name in self.columns if not name.isdecimal()]

    def __post_init__(self) -> None:
        if self.header_rows is not None and self.header_rows < 1:
            raise ValueError(f"--header-rows is {self.header_rows}. Pass 1 or more, or --no-header.")
        if (self.row_names or self.header_rows) and self.header is False:
            raise ValueError("--row-names and --header-rows describe a header. Drop them, or --no-header.")
        if self.wide and self.columns:
            raise ValueError("--columns is for long tables. With --wide, pass --id-column or --skip-columns.")
