"""A workbook's sheet as text cells, with numbers at full precision."""

from functools import partial
from pathlib import Path

import fastexcel
import numpy as np
import pandas as pd
import pyarrow as pa

from npm_toolkit.io.cells import Cells
from npm_toolkit.io.extent import check_extent
from npm_toolkit.io.shown import shown


def workbook_cells(path: Path, sheet: str | None) -> Cells:
    # The old format is no zip, and ends at 65,536 rows of 256 columns.
    if path.suffix.lower() != ".xls":
        check_extent(path, sheet)
    book = fastexcel.read_excel(path)
    load = partial(book.load_sheet, header_row=None, skip_rows=0, dtypes="string")
    # A sheet of notes has one column, and is no rival to a table.
    names = [sheet] if sheet else [name for name in book.sheet_names if load(name).width > 1]
    if len(names) > 1 or not set(names) <= set(book.sheet_names):
        listed = ", ".join(map(shown, book.sheet_names))
        raise ValueError(f"{path} has the sheets {listed}. Choose one with --sheet.")
    name = (names or book.sheet_names)[0]
    texts, errors = load(name).to_arrow_with_errors()
    numbers = load(name, dtypes="float").to_arrow()
    columns = [np.array(column.fill_null("").to_pylist(), dtype=object) for column in texts.columns]
    for column, exact in zip(columns, numbers.columns, strict=True):
        # As text, fastexcel rounds a number to nine decimals.
        values = exact.to_numpy(zero_copy_only=False)
        is_fraction = np.isfinite(values) & (values != np.round(values))
        rounded = is_fraction & (pd.to_numeric(column, errors="coerce") != values)
        column[rounded] = [repr(value) for value in values[rounded].tolist()]
    for error in errors.errors if errors else ():
        row, position = error.offset_position
        columns[position][row] = "#ERROR"
    return Cells.from_columns(
        [pa.array(column, pa.large_string()) for column in columns], 1, f"sheet {shown(name)}"
    )
