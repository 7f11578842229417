"""Tells whether two datasets' transforms have learned the same for a feature."""

import re

from shardmill.graphs.description import WHOLE_GRAPH, description_of
from shardmill.records.manifest import Stored
from shardmill.records.names import SPEC_FILE, TRANSFORM_FN

# A build that records no `fits` may have fitted a feature if its spec has one of these.
_FITTING = re.compile(
    rb"z_score|min_max|bucketi[sz]e|mean|median|most_frequent|mode\b(?!:)|tf_idf|_encode|"
    rb"vocabulary|preprocessing_fn|fitted_from"
)


class Fits:
    """What one build's transforms have learned."""

    def __init__(self, stored: Stored) -> None:
        described = description_of(stored.manifest)
        self._fits = described.fits or {}
        if described.fits is None:
            is_fitted = described.needs and _FITTING.search(stored.read(SPEC_FILE) or b"")
            unlisted = described.needs.keys() - described.vocabularies.keys()
            self._fits = dict.fromkeys(unlisted if is_fitted else (), WHOLE_GRAPH)
        # Appends add tokens to a growing vocabulary's files, and leave the fit as it is.
        self._graph = {
            name: entry["sha256"]
            for path, entry in stored.manifest.files.items()
            if (name := path.partition("/")[2]).startswith(f"{TRANSFORM_FN}/")
            and not (described.growing and "/assets/" in name)
        }

    def has(self, name: str) -> bool:
        return name in self._fits

    def agrees(self, other: "Fits", name: str) -> bool:
        ours, theirs = self._fits.get(name), other._fits.get(name)
        return self._graph == other._graph or ours == theirs != WHOLE_GRAPH
