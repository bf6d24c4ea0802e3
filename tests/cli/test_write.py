import csv

import pandas as pd
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from npm_toolkit.cli.outputs import check_outputs
from npm_toolkit.cli.write import write_table
from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import read_long
from npm_toolkit.reading.wide import read_wide

IDS = st.text("ab07=+-@',;:\"\n é", min_size=1, max_size=6).filter(lambda text: text == text.strip())


@given(st.lists(IDS, min_size=1, max_size=5, unique=True))
@example(["=1+1", "'=1+1", "-1", "'-1", "007", "@x", "NA"])
def test_ids_stay_text_and_read_back(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("ids") / "out.csv"
    frame = pd.DataFrame({"user": ids, "item": ids[::-1], "rating": -0.1})
    write_table([frame[:1], frame[1:]], path)
    assert read_long(path, Layout())[0].to_numpy().tolist() == frame.to_numpy().tolist()
    with path.open(encoding="utf-8", newline="") as stream:
        for cell in (cell for row in csv.reader(stream) for cell in row):
            assert cell[0] not in "=+-@" or float(cell.replace(",", ".")) <= 0


def test_column_names_stay_text_and_read_back(tmp_path):
    write_table([pd.DataFrame({"user": ["a"], "=A1": [1.5], "007": [2.0]})], tmp_path / "w.tsv")
    assert (tmp_path / "w.tsv").read_text().startswith("user\t'=A1\t007\n")
    assert read_wide(tmp_path / "w.tsv", Layout(wide=True)).column_ids == ["=A1", "007"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_write_leaves_the_old_file_whole(tmp_path, failure):
    def chunks():
        yield pd.DataFrame({"a": [1]})
        raise failure

    (path := tmp_path / "out.csv").write_text("old")
    with pytest.raises(failure):
        write_table(chunks(), path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["absent/out.csv", ".", "out.xlsx"])
def test_a_path_that_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises((OSError, ValueError), match="Cannot write"):
        check_outputs([], table=tmp_path / name)


def test_a_carriage_return_starts_no_cell(tmp_path):
    write_table([pd.DataFrame({"x\r=2": ["a", "x\r=1+1"], "n": [1, 2]})], tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as stream:
        assert list(csv.reader(stream)) == [["x\r=2", "n"], ["a", "1"], ["x\r=1+1", "2"]]


@pytest.mark.parametrize("name", ["wide.csv", "wide.tsv"])
def test_a_wide_matrix_reads_back_exactly(tmp_path, name):
    columns = ["id", "a,b", 'c"d', "e\tf", "g\nh"]
    frame = pd.DataFrame(
        [["x,y", 0.1, 1e-300, float("nan"), -2.0], ["=z", 1 / 3, 0.0, 5.0, 1e22]], columns=columns
    )
    write_table([frame], tmp_path / name)
    back = pd.read_csv(
        tmp_path / name, sep="," if name.endswith("csv") else "\t", float_precision="round_trip"
    )
    pd.testing.assert_frame_equal(back, frame.replace("=z", "'=z"), check_dtype=False, check_exact=True)
