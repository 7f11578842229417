"""Steps against scikit-learn, SciPy, pandas and tensorflow-text, all in one build."""

import re

import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.fft
import scipy.signal
import tensorflow as tf
from sklearn import impute, preprocessing
from sklearn.feature_extraction import text as sklearn_text

from shardmill.graphs.description import description_of
from shardmill.graphs.running import StoredGraph
from tests.building import build_data, plain, stored_of

ROWS, RATE = 120, 8000
PARTS = [
    "year",
    "quarter",
    "month",
    "day",
    "day_of_year",
    "day_of_week",
    "hour",
    "minute",
    "second",
]
random = np.random.default_rng(0)
WORDS = ["the", "Cat", "cats", "sitting", "sat", "unhappy", "happily", "walk", "walked", "walking"]
WORDS += ["naïve", "Straße", "ﬁn", "Ñandú", "東京"]
TEXTS = [
    random.choice([" ", "  ", "\n", "\u2003"]).join(random.choice(WORDS, random.integers(0, 12)))
    for _ in range(ROWS)
]
MATRIX = random.normal([0, 50, -3], [1, 20, 0], (ROWS, 3))
HOLED = np.where(random.random(MATRIX.shape) < 0.2, np.nan, MATRIX)
COLOURS = random.choice(["red", "green", "blue"], ROWS)
TAGS = [list(random.choice(list("abcde"), random.integers(0, 4))) for _ in range(ROWS)]
# With the last second of winter time and the first of summer time, and leap days.
SECONDS = [1_615_705_199, 1_615_705_200, 951_825_600, -1, 1_609_520_000]
SECONDS += random.integers(-2_000_000_000, 2_100_000_000, ROWS - len(SECONDS)).tolist()
CLIPS = [random.normal(size=n).astype(np.float32) for n in random.integers(200, 900, ROWS - 1)]
CLIPS.append(random.normal(size=30 * RATE).astype(np.float32))  # More than one block of frames.
COLUMNS = {
    "text": TEXTS,
    "matrix": pa.array(MATRIX.tolist(), pa.list_(pa.float64(), 3)),
    "holed": pa.array(HOLED.tolist(), pa.list_(pa.float64(), 3)),
    "colour": COLOURS,
    "tags": TAGS,
    "when": pa.array(SECONDS, pa.timestamp("s", "UTC")).cast(pa.timestamp("ms", "UTC")),
    "day": pa.array([second // 86_400 * 5 for second in SECONDS], pa.date32()),
    "audio": CLIPS,
}
GRAMS = ["tokenize", {"ngrams": [1, 2]}, {"vocabulary": {"oov_buckets": 0}}]
CASES = {
    "z": ("holed", {"z_score": {"per": "element"}}),
    "unit": ("matrix", {"min_max": {"per": "channel"}}),
    "means": ("holed", {"impute": {"strategy": "mean", "per": "element"}}),
    "medians": (
        "holed",
        {"impute": {"strategy": "median", "per": "element"}},
        {"z_score": {"per": "element"}},
    ),
    "quartiles": ("matrix", {"bucketize": {"buckets": 4, "per": "element"}}),
    "hot": ("colour", {"vocabulary": {"oov_buckets": 0}}, "one_hot"),
    "many": ("tags", "vocabulary", "multi_hot"),
    "hashed": ("colour", {"hash_bucket": 1000}),
    "local": ("when", {"date_part": {"part": PARTS, "timezone": "America/New_York"}}),
    "shifted": ("when", {"date_part": {"part": "hour", "timezone": "-03:30"}}),
    "calendar": ("day", {"date_part": ["year", "month", "day", "week", "is_weekend"]}),
    "plain": ("text", {"normalize": {"strip_accents": True}}),
    "grams": ("text", "tokenize", {"ngrams": [1, 3]}),
    "letter_grams": ("text", "normalize", {"tokenize": "character"}, {"ngrams": 3}),
    "tf_idf": ("text", *GRAMS, "tf_idf"),
    "damped": ("text", *GRAMS, {"tf_idf": {"norm": "l1", "sublinear_tf": True}}),
    "pieces": ("text", "tokenize", {"subwords": {"size": 70, "reserved": ["[GO]"]}}),
    "mels": ("audio", {"log_mel": {"sample_rate": RATE, "bands": 20, "min_hz": 100}}),
    "mfcc": ("audio", {"mfcc": {"sample_rate": RATE, "bands": 20, "min_hz": 100}}),
    "even_mels": (
        "audio",
        {"log_mel": {"sample_rate": RATE, "bands": 20, "min_hz": 100}},
        {"z_score": {"per": "channel"}},
    ),
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    transforms = {name: {"from": case[0], "steps": list(case[1:])} for name, case in CASES.items()}
    return build_data(tmp_path_factory.mktemp("oracles"), pa.table(COLUMNS), transforms=transforms)


@pytest.fixture(scope="module")
def found(built):
    rows = list(built.rows())
    return {name: [row[name] for row in rows] for name in CASES}


def test_statistics_for_each_element_agree_with_scikit_learn(found):
    scaled = preprocessing.StandardScaler().fit_transform
    expected = {
        "z": scaled(HOLED),
        "unit": preprocessing.MinMaxScaler().fit_transform(MATRIX),
        "means": impute.SimpleImputer().fit_transform(HOLED),
        "medians": scaled(impute.SimpleImputer(strategy="median").fit_transform(HOLED)),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-6, err_msg=name)
    bins = preprocessing.KBinsDiscretizer(4, encode="ordinal").fit_transform(MATRIX[:, :2])
    np.testing.assert_array_equal(np.array(found["quartiles"])[:, :2], bins)


def test_one_hot_and_multi_hot_agree_with_scikit_learn(built, found):
    encoder = preprocessing.OneHotEncoder(categories=[built.vocabulary("hot")])
    np.testing.assert_array_equal(found["hot"], encoder.fit_transform(COLOURS[:, None]).toarray())
    binarizer = preprocessing.MultiLabelBinarizer(classes=[*built.vocabulary("many"), "unseen"])
    np.testing.assert_array_equal(found["many"], binarizer.fit_transform(TAGS))


def test_hash_buckets_are_those_of_keras(found):
    np.testing.assert_array_equal(found["hashed"], keras.layers.Hashing(1000)(COLOURS.tolist()))


def test_date_parts_agree_with_pandas_across_daylight_saving(found):
    times = pd.to_datetime(SECONDS, unit="s", utc=True)
    local = times.tz_convert("America/New_York")
    np.testing.assert_array_equal(found["local"], np.stack([getattr(local, p) for p in PARTS], 1))
    np.testing.assert_array_equal(found["shifted"], times.tz_convert("-03:30").hour)
    days = COLUMNS["day"].to_pylist()
    expected = [[d.year, d.month, d.day, d.isocalendar().week, d.weekday() > 4] for d in days]
    assert plain(found["calendar"]) == expected


def test_normalizing_and_ngrams_agree_with_scikit_learn(found):
    unaccented = [sklearn_text.strip_accents_unicode(text).lower() for text in TEXTS]
    assert found["plain"] == [" ".join(text.split()) for text in unaccented]
    words = sklearn_text.CountVectorizer(lowercase=False, token_pattern=r"\S+", ngram_range=(1, 3))
    assert plain(found["grams"]) == list(map(words.build_analyzer(), TEXTS))
    letters = sklearn_text.CountVectorizer(analyzer="char", ngram_range=(3, 3)).build_analyzer()
    assert plain(found["letter_grams"]) == [letters(re.sub(r"\s+", " ", text)) for text in TEXTS]


@pytest.mark.parametrize(
    ("name", "options"), [("tf_idf", {}), ("damped", {"norm": "l1", "sublinear_tf": True})]
)
def test_tf_idf_agrees_with_scikit_learn(built, found, name, options):
    oracle = sklearn_text.TfidfVectorizer(
        lowercase=False, token_pattern=r"\S+", ngram_range=(1, 2), **options
    )
    expected = oracle.fit_transform(TEXTS).toarray()
    order = [oracle.vocabulary_[token] for token in built.vocabulary(name)[1:]]
    assert len(order) == expected.shape[1]
    np.testing.assert_allclose(np.array(found[name])[:, 1:], expected[:, order], atol=1e-6)


@pytest.mark.slow
def test_learned_subwords_are_cut_as_tensorflow_text_cuts_them_and_decode_again(built, found):
    import tensorflow_text

    pieces = built.vocabulary("pieces")
    assert 65 <= len(pieces) <= 70
    assert pieces[:3] == ["[PAD]", "[UNK]", "[GO]"]
    pairs = tf.lookup.KeyValueTensorInitializer(pieces, tf.range(len(pieces), dtype=tf.int64))
    oracle = tensorflow_text.WordpieceTokenizer(tf.lookup.StaticVocabularyTable(pairs, 1))
    texts = [*TEXTS, "catwalking hats zebra walk東京", "a" * 100, "a" * 101]
    words = tf.ragged.constant([text.split() for text in texts], tf.string)
    expected = oracle.tokenize(words).merge_dims(1, 2).to_list()
    assert plain(found["pieces"]) == expected[:ROWS]
    graph = StoredGraph(
        f"{built.directory}/transform_fn", description_of(stored_of(built).manifest)
    )
    others = graph.apply(pa.table({"text": pa.array(texts[ROWS:], pa.large_string())}))[0]
    assert others["pieces"].to_pylist() == expected[ROWS:]
    assert built.decode("pieces", found["pieces"]) == [" ".join(t.split()) for t in TEXTS]


def test_log_mel_and_mfcc_agree_with_scipy(found):
    filters = tf.signal.linear_to_mel_weight_matrix(
        20, 129, RATE, 100, RATE / 2, tf.float64
    ).numpy()
    window = scipy.signal.get_window("hann", 200)
    for clip, mels, mfcc in zip(CLIPS, found["mels"], found["mfcc"], strict=True):
        spectra = scipy.signal.stft(
            clip.astype(float), RATE, window, 200, 120, 256, boundary=None, padded=False
        )[2]
        expected = np.log(np.abs(spectra.T * window.sum()) ** 2 @ filters + 1e-6)
        np.testing.assert_allclose(np.stack(mels), expected, atol=1e-5)
        cepstra = scipy.fft.dct(expected, norm="ortho")[:, :13]
        np.testing.assert_allclose(np.stack(mfcc), cepstra, atol=1e-4)
    expected = preprocessing.scale(np.concatenate(found["mels"]).astype(float))
    np.testing.assert_allclose(np.concatenate(found["even_mels"]), expected, atol=1e-5)
