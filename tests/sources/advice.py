"""Follows the advice of an error or a warning, as a user would."""

import re

import pytest
import yaml

from shardmill import ShardmillError
from tests.reading import read


def advised(message):
    """The first option that a message spells out, such as `comment: "#"`."""
    return yaml.safe_load(re.search(r"`(\w+: [^`]+)`", message)[1])


def ways_on(message):
    """The options that each sentence of a message spells out, for those that have any."""
    sentences = (re.findall(r"`(\w+: [^`]+)`", part) for part in re.split(r"\.\s", message))
    return [yaml.safe_load("\n".join(options)) for options in sentences if options]


def refusal_of(folder, content, name="data.csv", **options):
    with pytest.raises(ShardmillError) as refusal:
        read(folder, content, name, **options)
    return str(refusal.value)


def after_refusal(folder, content, name="data.csv", source=None):
    advice = advised(refusal_of(folder, content, name, source=source))
    return read(folder, content, name, source=(source or {}) | advice)
