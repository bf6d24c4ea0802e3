from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from npm_toolkit.io import long_csv
from npm_toolkit.io.write import write_table


@pytest.mark.parametrize("name", ["t.csv", "t.tsv"])
def test_a_long_table_is_written_as_pandas_would(name, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    edges = [0.0, -0.0, 5.0, np.nan, np.inf, -np.inf, 1e-4, 1e6, 999_999.0, 1e16]
    numbers = np.r_[edges, rng.normal(size=4990) * 10.0 ** rng.integers(-9, 20, 4990)]
    table = pd.DataFrame(
        {
            "id, or not": rng.choice(["007", "a,b", 'say "x"', "two\nlines", "a\tb", "=1+1", "é", ""], 5000),
            "double": numbers,
            "single": numbers.astype(np.float32),
            "count": rng.integers(-9, 10**12, 5000),
            "flag": numbers > 0,
        }
    )
    monkeypatch.setattr(long_csv, "_CELLS_PER_TASK", 1)
    monkeypatch.setattr(long_csv, "_lines", spy := Mock(wraps=long_csv._lines))
    write_table([table], tmp_path / name)
    fast = (tmp_path / name).read_bytes()
    monkeypatch.setattr(long_csv, "_MIN_ROWS", 10**6)
    write_table([table], tmp_path / name)
    assert spy.call_count == 3
    assert fast.split(b"\n") == (tmp_path / name).read_bytes().split(b"\n")
