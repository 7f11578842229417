"""One version of Shardmill gives one set of bytes."""

import json
from pathlib import Path

import pytest

import shardmill
from tests.records import pinned_shards
from tests.records.pinned_shards import PINS, SPECS, hashes_of

PINNED = json.loads(PINS.read_text())
ADVICE = "If that is meant, run `python -m tests.records.pinned_shards`."


@pytest.mark.parametrize("name", SPECS)
def test_shards_have_the_pinned_bytes(name, tmp_path):
    assert hashes_of(name, tmp_path) == PINNED["shards"][name], ADVICE


def test_the_pins_and_the_changelog_are_those_of_this_version():
    assert PINNED["version"] == shardmill.__version__, ADVICE
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    assert changelog.split("\n## ")[1].startswith(f"{shardmill.__version__}\n")


def test_changed_bytes_are_pinned_only_under_a_new_version(tmp_path, monkeypatch):
    monkeypatch.setattr(pinned_shards, "hashes_of", lambda name, folder: {"train": ["other"]})
    (pins := tmp_path / "pins.json").write_text(json.dumps(PINNED))
    with pytest.raises(SystemExit, match="raise the version"):
        pinned_shards.renew(pins)
    monkeypatch.setattr(shardmill, "__version__", "99.0")
    pinned_shards.renew(pins)
    assert json.loads(pins.read_text())["shards"]["plain"] == {"train": ["other"]}
