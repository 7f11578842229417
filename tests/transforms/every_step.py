"""One table, and transforms that use every step on it, with what can go wrong for each."""

import datetime

import numpy as np
import pyarrow as pa

from tests.transforms.pictures import encoded, picture

PIECES = ["[PAD]", "[UNK]", "[CLS]", "the", "cat", "##s", "s", "##at", "do", "##g", "caf", "##é"]
_random = np.random.default_rng(0)
_UTC = datetime.UTC

TABLE = pa.table(
    {
        "Count (n)": [1, None, 3, 8, 0],
        "x": pa.array([1.5, 2.0, None, -4.0, 0.1], pa.float32()),
        "wide": [0.1, 1e-300, 16777217.0, -2.5, 3.0],
        "flag": [True, False, True, True, False],
        "city": ["a", "b", "a", None, "line\nbreak"],
        "text": ["The cats sat.", "", None, "Café, <b>DOG</b>\u00a0the dog!", "the  the zebra"],
        "reply": ["the cat", "a dog", "no", "the end", "dog"],
        "tags": [["a", "b"], [], None, ["b", "b", "c"], [""]],
        "vector": pa.array([[1, 2], [3, 5], [0, 9], [4, 4], [7, 1]], pa.list_(pa.float32(), 2)),
        "when": pa.array(
            [datetime.datetime(2020, m, 29, 23, 30, tzinfo=_UTC) for m in (2, 3, 10, 12)] + [None],
            pa.timestamp("s", "Europe/Paris"),
        ),
        "photo": [
            encoded(picture(), "JPEG", orientation=6),
            encoded(picture(seed=1).convert("P")),
            None,
            encoded(picture(90, 70, 2).convert("CMYK"), "JPEG"),
            encoded(picture(seed=3), "WEBP"),
        ],
        "mask": [encoded(picture(seed=n).convert("P")) if n != 1 else None for n in range(5)],
        "boxes": [[[1.0, 2, 3, 4]], [], None, [[0, 0, 9, 9], [5, 5, 1, 1]], [[2, 2, 2, 2]]],
        "sound": pa.array(
            [_random.normal(size=n).tolist() for n in (900, 0, 50, 333)] + [[0.0] * 500],
            pa.list_(pa.float32()),
        ),
        "y": ["no", "yes", "no", "yes", "no"],
    }
)
FEATURES = {
    "sound": {"shape": [None], "ragged": False},
    "boxes": {"shape": [None, 4], "ragged": False},
}
_WORDS = ["normalise", "tokenise"]
_SHARED = {"vocabulary": {"shared": "both", "reserved": ["[GO]", "[END]"]}}
_MARKED = {"add_tokens": {"start": "[GO]", "end": "[END]"}}


def _from(source, *steps):
    return {"from": source, "steps": list(steps)}


def _after(sources, *steps):
    return {"from_transformed": sources, "steps": list(steps)}


TRANSFORMS = {
    "joined": _after(
        ["scaled", "hot", "vector", "flag"], "concat", {"z_score": {"per": "element"}}
    ),
    "scaled": _from("Count (n)", {"impute": "median"}, "log1p", "z_score"),
    "narrow": _from("x", {"clip": [-1, 1.8]}, "min_max", {"cast": "float16"}),
    "bucket": _from("wide", {"bucketize": 3}),
    "mapped": _from("city", {"map_values": {"b": None, "a": "z"}}),
    "hot": _from("city", "vocabulary", "one_hot"),
    "hot_lists": _from("tags", "vocabulary", "one_hot"),
    "many_hot": _from("tags", "vocabulary", {"multi_hot": {"counts": True}}),
    "hashed": _from("Count (n)", {"hash_bucket": 7}),
    "crossed": _after(["bucket", "city", "flag"], {"cross": 11}),
    "pairs": _from(["city", "reply"], "cross", "vocabulary"),
    "month": _from("when", {"date_part": "month"}, "one_hot"),
    "clock": _from("when", {"date_part": ["day_of_week", "hour"]}),
    "ranked": _from("vector", {"bucketize": {"buckets": 2, "per": "element"}}),
    "clean": _from("text", {"normalize": {"strip_html": True, "strip_accents": True}}),
    "words": _from("text", *_WORDS, _SHARED, {"truncate": 3}, _MARKED, {"pad": 6}),
    "answer": _from("reply", "tokenize", _SHARED, _MARKED),
    "letters": _from("text", {"tokenize": "character"}, "vocabulary"),
    "weights": _from("text", *_WORDS, {"ngrams": [1, 2]}, "vocabulary", "tf_idf"),
    "few_weights": _from("tags", "vocabulary", {"tf_idf": {"sparse": True}}),
    "pieces": _from("text", *_WORDS, {"subwords": PIECES}, {"add_tokens": {"start": "[CLS]"}}),
    "pixels": _from("photo", {"decode_image": {"size": [8, 12], "resize": "pad"}}),
    "whole": _from("photo", {"decode_image": {"channels": 1}}),
    "classes": _from("mask", {"decode_mask": {"size": [8, 12], "resize": "pad", "fill": 255}}),
    "moved": _from("boxes", {"resize_boxes": "pixels"}),
    "tiles": _after("pixels", {"z_score": {"per": "channel"}}, {"patches": 4}),
    "unit": _after("pixels", {"rescale": 1 / 255}),
    "mels": _from("sound", {"log_mel": {"bands": 12, "sample_rate": 8000}}),
    "cepstra": _from("sound", {"mfcc": {"sample_rate": 8000}}, {"truncate": 4}, {"pad": 4}),
    "ratio": {"compute": "`Count (n)` / 3 + x / 7 + 0.1 + 0.2", "steps": [{"cast": "float32"}]},
    "chosen": {"compute": "where(flag and len(tags) > 1, upper(city), coalesce(text, reply))"},
    "age": {"compute": "floor(days_between(when, '2021-01-01')) + log(sqrt(x))"},
    "often": _from("tags", "count_encode"),
    "y": ["vocabulary"],
}
