from datetime import UTC, date, datetime

import numpy as np
import pandas as pd
import pytest

from npm_toolkit.reading.times import to_seconds

APRIL_3 = datetime(2024, 4, 3, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("cell", "form", "hours"),
    [
        ("2024-04-03", None, 0),
        ("2024/04/03 14:30", None, 14.5),
        ("2024-04-03", "day-first", 0),
        ("2024-04-03T14:00:00+02:00", None, 12),
        ("3 Apr 2024", None, 0),
        ("April 3, 2024", None, 0),
        ("03-Apr-24", "day-first", 0),
        ("13.04.2024", None, 240),
        ("4/13/24 2:00 PM", "month-first", 254),
        ("04/04/2024", None, 24),
        ("03/04/2024", "day-first", 0),
        ("03.04.24 06:00", "day-first", 6),
        ("04/03/2024", "month-first", 0),
        (date(2024, 4, 3), None, 0),
        (pd.Timestamp("2024-04-03 02:00", tz="Europe/Paris"), None, 0),
        (np.datetime64("2024-04-03"), None, 0),
        (APRIL_3, None, 0),
        (str(int(APRIL_3)), None, 0),
        (int(APRIL_3) * 10**3, None, 0),
        (int(APRIL_3) * 10**9, None, 0),
        (45385.25, "days", 6),
        (20240403, "yyyymmdd", 0),
        ("2024-04-03 14:30:00 UTC", None, 14.5),
        ("20240403T143000Z", None, 14.5),
        ("Wed 03/04/2024", "%a %d/%m/%Y", 0),
        (202404031430, "%Y%m%d%H%M", 14.5),
        ("03042024", "%d%m%Y", 0),
        ("2024-04-03 14:30 GMT+0200", "%Y-%m-%d %H:%M GMT%z", 12.5),
        (date(2024, 4, 3), "%d%m%Y", 0),
    ],
)
def test_times_are_read_as_they_are_saved(cell, form, hours):
    for column in [cell], pd.Series([cell]):
        assert (to_seconds(column, form) - APRIL_3) / 3600 == pytest.approx([hours], abs=1e-6)


def test_each_cell_is_read_alone():
    cells = [
        "2024-04-03",
        "13/04/2024",
        "04/14/2024",
        "1712102400",
        "1712102400000",
        "2024-04-03T01:00+01:00",
        "2024-04-03T01:00",
        "2024-04-03 14+02",
        "2024-04-03 14",
    ]
    assert to_seconds(cells).tolist() == [to_seconds([cell])[0] for cell in cells]
    assert to_seconds([0, 5 * 86400], "seconds").tolist() == [0, 5 * 86400]
    assert not len(to_seconds([]))


@pytest.mark.parametrize(
    ("cells", "form", "message"),
    [
        (["13/04/2024", "03/04/2024"], None, "'03/04/2024'.*day-first.*month-first"),
        ([45385, 45386], None, "days.*seconds"),
        ([20240403, 20240404], None, "yyyymmdd"),
        (["04/13/2024"], "day-first", "no day-first time"),
        (["13/04/2024"], "month-first", "no month-first time"),
        (["2024-04-03", None], None, "empty cell"),
        (pd.to_datetime(["2024-04-03", None]), None, "empty cell"),
        (["10:30"], None, "no time"),
        (["today"], None, "no time"),
        (["2024-02-30"], None, "no time"),
        (["2024-04-03"], "iso", "Pass one of"),
        (["2024-03-04 00:00:00"], "%Y-%d-%m %H:%M:%S", "conflicts with ISO"),
        (["Apr 3"], "%b %d", "with a year"),
        (["Wed 03/04/2024"], "day-first", "no day-first time.*strptime"),
        (["03 04 2024"], "day-first", "no day-first time"),
        (["2024-04-03 14:30 GMT+2"], None, "GMT"),
        (["Oct 15 10:30:00"], None, "no time"),
        (["24-01-28"], None, "two ways"),
        ([20240403, 0], None, "20240403"),
        ([20240403, 0], "yyyymmdd", "holds 0"),
        ([1122024], "%d%m%Y", "1122024"),
        *(([digits], None, "two ways") for digits in (240403, 2024040314, 202404031430, 20240403143000)),
    ],
)
def test_an_ambiguous_or_unreadable_time_is_refused(cells, form, message):
    with pytest.raises(ValueError, match=message):
        to_seconds(cells, form)
