import datetime
import zoneinfo

import shardmill
from shardmill.cli import row_display


def test_head_shows_zones_and_times_of_day(tmp_path):
    noon = datetime.datetime(2020, 6, 1, 12)
    at = noon.replace(tzinfo=zoneinfo.ZoneInfo("Europe/Paris"))
    row = {"at": at, "naive": noon, "in": {"times": [datetime.time(1, 2, 3)]}}
    dataset = shardmill.save([row], tmp_path)
    assert list(row_display.json_lines(dataset, "train", 1)) == [
        '{"at": "2020-06-01T10:00:00.000000Z", "naive": "2020-06-01T12:00:00.000000", '
        '"in": {"times": ["01:02:03.000000"]}}'
    ]
    assert list(row_display.table(dataset, "train", 1))[1].split()[::2] == [
        "2020-06-01T10:00:00.000000Z",
        '["01:02:03.000000"]',
    ]


def test_wide_and_combining_characters_keep_the_columns_in_line(tmp_path):
    dataset = shardmill.save({"word": ["東京都", "e\u0301"], "n": [1, 2]}, tmp_path)
    lines = list(row_display.table(dataset, "train", 2))
    assert lines == ["word    n", "東京都  1", "e\u0301       2"]
