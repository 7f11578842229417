"""Follows the advice of an error or a warning, as a user would."""

import re

import pytest
import yaml

from shardmill import ShardmillError
from tests.reading import read


def advised(message):
    """The first option that a message spells out, such as `comment: "#"`."""
    return yaml.safe_load(re.search(r"`(\w+: [^`]+)`", message)[1])


def after_refusal(folder, content, name="data.csv", source=None):
    with pytest.raises(ShardmillError) as refusal:
        read(folder, content, name, source=source)
    return read(folder, content, name, source=(source or {}) | advised(str(refusal.value)))


def after_warning(folder, content, name="data.csv"):
    (warning,) = read(folder, content, name).warnings
    found = read(folder, content, name, source=advised(warning))
    assert not found.warnings
    return found
