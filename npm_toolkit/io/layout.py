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
    missing: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    wide: bool = False
    id_column: str | None = None
    skip_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'--decimal is "{self.decimal}". Pass "." or ",".')
        if self.wide and self.columns:
            raise ValueError("--columns is for long tables. With --wide, pass --id-column or --skip-columns.")
