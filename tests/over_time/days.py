"""A source that gets a folder a day, and the dataset that is made of it."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from click.testing import CliRunner

import shardmill
from shardmill.cli import commands
from shardmill.records.versions import gc as collecting
from shardmill.records.versions import verify as verifying
from tests.building import rows_of

SPLITS = {"ratios": {"train": 0.7, "test": 0.3}, "key": "id"}


def day(number):
    return f"2026-03-{number:02d}"


def run(*args):
    """A command in this process. Its errors are raised."""
    result = CliRunner().invoke(commands, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def ids_of(dataset):
    return sorted(row["id"] for split in dataset.splits for row in rows_of(dataset, split))


def totals(dataset):
    return {name: sum(own.values()) for name, own in dataset.partitions.items()}


@dataclass
class Days:
    folder: Path
    spec: dict = field(default_factory=lambda: {"partition": "day"})

    @property
    def out(self):
        return self.folder / "out"

    def write(self, number, ids, name="a.csv", user=lambda n: f"user{n % 5}"):
        lines = (f"{n},{n / 2},{user(n)}\n" for n in ids)
        return self.put(f"day={day(number)}/{name}", "id,x,user\n" + "".join(lines))

    def write_mixed(self, name, days_by_id):
        return self.put(
            name, "id,day\n" + "".join(f"{n},{day(d)}\n" for n, d in days_by_id.items())
        )

    def put(self, name, text):
        (path := self.folder / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def remove(self, number):
        shutil.rmtree(self.folder / "in" / f"day={day(number)}")

    def append(self, replace=False, rebuild=None, keep=None, **spec):
        spec = {"source": str(self.folder / "in"), **self.spec, **spec}
        return shardmill.build(
            spec, self.out, append=True, replace=replace, rebuild=rebuild, keep=keep
        )

    def open(self, version=None):
        return shardmill.open(self.out, version)

    def collect(self):
        """Runs `gc`, and checks what is left."""
        collecting.collect(self.out, 0)
        assert verifying.verify(self.open()._stored)[1] == []
