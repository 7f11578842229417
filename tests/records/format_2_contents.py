"""How the datasets in `format_2` were made, by the release af78291.

They are never made again: later versions must read, serve, append to and roll back these very
files. `expected.json` beside them holds what that release read, served and appended.
"""

import json
import shutil
from pathlib import Path

from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers

import shardmill
from shardmill.cli import commands
from tests.building import plain, rows_of

STEP = """\
from shardmill.extend import Step


class Center(Step):
    def summarize(self, values):
        return {"sum": values.sum(), "count": len(values)}

    def merge(self, a, b):
        return {name: a[name] + b[name] for name in a}

    def apply(self, values, summary):
        return values - summary["sum"] / summary["count"]
"""
SPECS = {
    "clicks": """\
source: clicks
partition: {by: day, retain: 30}
history:
  entity: user
  time: at
  features:
    seen: {take: count}
    recent: {take: list, of: id, last: 3}
splits: {ratios: {train: 0.7, test: 0.3}, key: id}
transforms:
  item: [{vocabulary: {grow: 6}}]
  price: [steps.py:Center]
label: clicked
""",
    "documents": """\
source: documents
features: {tags: {dtype: string, shape: [null], optional: true}}
map: {tokenizer: tokenizer.json}
""",
    "orders": """\
source: orders
filter: id != 3
splits: {ratios: {train: 0.7, test: 0.3}, key: id}
sample: {fraction: 0.5, where: bought == 0, key: id, weight: weight}
transforms:
  shop: [{target_encode: {target: bought}}]
label: bought
""",
}
REQUESTS = {
    "clicks": {
        "id": [1, 2, 3],
        "user": ["u1", "u2", "u3"],
        "at": [1, 2, 3],
        "item": ["item0", "item3", "unseen"],
        "price": [0.5, 2.0, 8.0],
        "seen": [0, 1, 2],
        "recent": [[], [1], [1, 2]],
    },
    "orders": {"id": [1, 2], "shop": ["shop1", "unseen"]},
}
DAYS, DELETED_USER = 3, "u2"


def write_sources(folder, days):
    """The specs, the files that they name, and the rows of the first `days` days."""
    files = {f"{name}.yaml": spec for name, spec in SPECS.items()} | {"steps.py": STEP}
    for day in range(1, days + 1):
        ids = range(20 * day - 20, 20 * day)
        clicks = (f"{n},u{n % 5},{n},item{n % (2 + day)},{n / 4},{n % 3 // 2}\n" for n in ids)
        orders = (f"{n},shop{n % 3},{int(n % 4 == 0)}\n" for n in ids)
        documents = [{"text": "a b c"[: 2 * (n % 3) + 1]} for n in ids[:4]]
        tagged = [row | {"tags": ["new"] * day} for row in documents] if day > 1 else documents
        files |= {
            f"clicks/day=2026-03-0{day}/a.csv": "id,user,at,item,price,clicked\n" + "".join(clicks),
            f"orders/{day}.csv": "id,shop,bought\n" + "".join(orders),
            f"documents/{day}.jsonl": "".join(json.dumps(row) + "\n" for row in tagged),
        }
    for name, text in files.items():
        if not (folder / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def as_json(value):
    return json.loads(json.dumps(plain(value), default=str))


def rows_in(dataset):
    return as_json({split: rows_of(dataset, split) for split in dataset.splits})


def served(dataset, name):
    tensors = dataset.transform(REQUESTS[name])
    return as_json(
        {key: tensors[key].numpy() for key in ("item", "price", "shop") if key in tensors}
    )


def run(*args):
    result = CliRunner().invoke(commands, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def make(folder: Path):
    """Writes the sources into `folder`, and the datasets into its `format_2`."""
    out, expected = folder / "format_2", {}
    for days in range(1, DAYS + 1):
        write_sources(folder, days)
        if days == 1:
            first = {"source": "documents", "map": {"tokenizer": "tokenizer.json"}}
            (folder / "first.yaml").write_text(json.dumps(first))
        for name in SPECS:
            spec = "first" if (name, days) == ("documents", 1) else name
            shardmill.build(folder / f"{spec}.yaml", out / name, append=True)
        if days == 2:
            run("tag", out / "clicks", "trained")
    run("delete", out / "clicks", "--where", f"user == '{DELETED_USER}'")
    write_sources(folder, DAYS + 1)
    for name in SPECS:
        dataset, copy = shardmill.open(out / name), folder / f"appended-{name}"
        shutil.copytree(out / name, copy)
        appended = shardmill.build(folder / f"{name}.yaml", copy, append=True)
        expected[name] = {"rows": rows_in(dataset), "appended": rows_in(appended)}
        if name in REQUESTS:
            expected[name]["served"] = served(dataset, name)
    expected["clicks"]["trained"] = rows_in(shardmill.open(out / "clicks", "trained"))
    (out / "expected.json").write_text(json.dumps(expected) + "\n")
