"""Makes up a shop's searches, in a SQLite database.

python examples/ranking/make_shop.py shop.db

Each search shows five items. People click on cheap ones, and on their favourite category.
"""

import contextlib
import datetime
import sqlite3
import sys

import numpy as np

_USERS, _ITEMS, _CATEGORIES, _SEARCHES, _SHOWN, _DAYS = 100, 120, 6, 6000, 5, 30
_TABLES = """
create table views (search integer, user integer, item text, ts text, clicked integer);
create table prices (item text, valid_from text, category text, price real);
"""


def _time(seconds: int) -> str:
    return str(datetime.datetime(2026, 3, 1) + datetime.timedelta(seconds=seconds))


def main(path: str) -> None:
    random = np.random.default_rng(0)
    favourites = random.integers(0, _CATEGORIES, _USERS)
    prices = random.uniform(5, 50, (_DAYS // 10, _ITEMS)).round(2)
    views = []
    for search, seconds in enumerate(
        np.sort(random.integers(0, _DAYS * 86_400, _SEARCHES)).tolist()
    ):
        user, items = int(random.integers(_USERS)), random.choice(_ITEMS, _SHOWN, replace=False)
        appeal = (
            4 * (items % _CATEGORIES == favourites[user]) - prices[seconds // 864_000, items] / 15
        )
        for item, clicked in zip(items, appeal + random.logistic(size=_SHOWN) > 1, strict=True):
            views.append((search, user, f"item{item}", _time(seconds), int(clicked)))
    changes = [
        (f"item{item}", _time(period * 864_000), f"category{item % _CATEGORIES}", float(price))
        for (period, item), price in np.ndenumerate(prices)
    ]
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.executescript(_TABLES)
        database.executemany("insert into views values (?, ?, ?, ?, ?)", views)
        database.executemany("insert into prices values (?, ?, ?, ?)", changes)


if __name__ == "__main__":
    main(*sys.argv[1:])
