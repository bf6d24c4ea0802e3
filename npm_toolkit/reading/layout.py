"""What the caller says about a file. Each field is a command-line flag."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """How to read a table. A field left at its default is worked out from the file."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    skip_lines: int | None = None
    header: bool | None = None
    header_rows: int | None = None
    missing: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    wide: bool = False
    id_column: str | None = None
    skip_columns: tuple[str, ...] = ()
    quotes: str | None = None
    comments: str | None = None
    row_names: bool | None = None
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
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'--decimal is "{self.decimal}". Pass "." or ",".')
        if self.quotes not in (None, "double", "backslash", "none"):
            raise ValueError(f'--quotes is "{self.quotes}". Pass double, backslash or none.')
        if self.comments not in (None, "#", "%", "#%", "%#", "none"):
            raise ValueError(f'--comments is "{self.comments}". Pass "#", "%", "#%" or none.')
        if self.header_rows is not None and self.header_rows < 1:
            raise ValueError(f"--header-rows is {self.header_rows}. Pass 1 or more, or --no-header.")
        if (self.row_names or self.header_rows) and self.header is False:
            raise ValueError("--row-names and --header-rows describe a header. Drop them, or --no-header.")
        if self.wide and self.columns:
            raise ValueError("--columns is for long tables. With --wide, pass --id-column or --skip-columns.")
