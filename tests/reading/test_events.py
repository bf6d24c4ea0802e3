import pytest

from npm_toolkit.reading.layout import Layout
from npm_toolkit.reading.long import read_events, read_long


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "e.csv").write_text(content)
        return tmp_path / "e.csv"

    return save


@pytest.mark.parametrize(
    ("content", "user_column", "values"),
    [
        ("user,item\n007,a\n8,b\n", "user", None),
        ("track_id,listener_id,plays\na,007,3\nb,8,1\n", "listener_id", [3, 1]),
        ("user,item,plays,notes,referrer_id\n007,a,3,x,1\n8,b,0,y,2\n", "user", [3, 0]),
        ("timestamp,user,item\n5,007,a\n6,8,b\n", "user", None),
        ("user,item,when\n007,a,2024-01-02\n8,b,2024-01-03\n", "user", None),
        ("007,a\n8,b\n", "column 1", None),
        ("007,a,1400000000\n8,b,1400000001\n", "column 1", None),
        ("007,2024-01-02 10:00,a\n8,2024-01-02 11:00,b\n", "column 1", None),
        ("007,a,4,1400000000123\n8,b,2,1400000001123\n", "column 1", [4, 2]),
    ],
)
def test_events_are_found_and_times_ignored(saved, content, user_column, values):
    rows, roles = read_events(saved(content), Layout())
    assert rows[["user", "item"]].to_numpy().tolist() == [["007", "a"], ["8", "b"]]
    assert (rows["value"].tolist() if "value" in rows else None) == values
    assert roles.names[0] == user_column


@pytest.mark.parametrize("content", ["ann,Heat\nbo,Up\n", "Critic,Beer\nbo,Up\n", "ann,Heat\n1,2\n"])
def test_a_private_run_asks_about_a_first_row_that_may_be_a_record(saved, content):
    with pytest.raises(ValueError, match="--header or --no-header"):
        read_events(saved(content), Layout(private=True))
    with pytest.raises(ValueError, match="--columns 1,2"):
        read_events(saved(content), Layout(private=True, header=False))
    rows, roles = read_events(saved(content), Layout(private=True, header=False, columns=("1", "2")))
    assert (len(rows), roles.names[0]) == (2, "column 1")


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("content", ["user,date\nann,2024-01-02\n", "user,when\nann,2024-01-02\n"])
def test_dates_are_not_items(saved, content, private):
    with pytest.raises(ValueError, match="--columns"):
        read_events(saved(content), Layout(private=private))


@pytest.mark.parametrize(
    "content", ["user,item\n1,2\n", "user,item,timestamp\n1,2,3\n", "1,2,1400000000\n", "1,2,2024-01-02\n"]
)
def test_events_are_not_read_as_ratings(saved, content):
    with pytest.raises(ValueError, match="--implicit"):
        read_long(saved(content), Layout())


def test_two_columns_of_counts_stop_the_reader(saved):
    with pytest.raises(ValueError, match="--columns user,item followed"):
        read_events(saved("user,item,plays,clicks\na,b,1,2\n"), Layout())
