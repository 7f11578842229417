"""A `preprocessing_fn` with every public analyzer and mapper. As a script, it is the oracle.

`python every_analyzer.py ROWS.json FOLDER` runs it with tensorflow-transform alone.
"""

import json
import os
import sys

import apache_beam as beam
import numpy as np
import tensorflow as tf
import tensorflow_transform as tft

VOCABULARIES = {
    "plain": {},
    "top": {"top_k": 7},
    "frequent": {"frequency_threshold": 11.5},
    "none_left": {"frequency_threshold": 1e6},
    "none_left_of_top": {"frequency_threshold": 1e6, "top_k": 3, "reserved_tokens": ["<a>"]},
    "only_reserved": {"frequency_threshold": 1e6, "reserved_tokens": ["<a>"]},
    "counts": {"store_frequency": True, "top_k": 9},
    "reserved": {"reserved_tokens": ["<pad>", "w0"], "top_k": 9, "store_frequency": True},
    "shuffled": {"fingerprint_shuffle": True, "top_k": 12},
    "records": {"file_format": "tfrecord_gzip", "reserved_tokens": ["<pad>"]},
    "covering": {"top_k": 3, "coverage_top_k": 1, "key_fn": lambda token: token[-1:]},
}


def _largest(batch):
    return batch[0].max()


class Largest(beam.PTransform):
    def expand(self, batches):
        return (batches | beam.Map(_largest) | beam.CombineGlobally(max),)


def preprocessing_fn(inputs):
    x, n, word, key = (inputs[name] for name in ("x", "n", "word", "key"))
    pair, label = tf.stack([x, tf.cast(n, tf.float32) + x], 1), n % 2
    weights = tf.cast(n % 3 + 1, tf.float32)
    tokens = tf.compat.v1.string_split(inputs["text"])
    ids = tft.compute_and_apply_vocabulary(tokens, vocab_filename="tokens")
    size = tft.experimental.get_vocabulary_size_by_name("tokens")
    options = VOCABULARIES | {"weighted": {"weights": weights}, "informed": {"labels": label}}
    out = {
        f"id_{name}": tft.compute_and_apply_vocabulary(
            word, vocab_filename=name, num_oov_buckets=1, **own
        )
        for name, own in options.items()
    }
    numbers = tft.vocabulary(n - 5, vocab_filename="numbers")
    tft.vocabulary(key, vocab_filename="unread")
    tft.annotate_asset("other_name", "unread")
    tft.experimental.approximate_vocabulary(key, 5, vocab_filename="approximate")
    table = tft.make_and_track_object(
        lambda: tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [7]), 0)
    )
    bounds, scaled = [[-1.0, 0.0, 2.0]], tft.scale_to_z_score(x)
    buckets = tft.bucketize(x, 4)
    document_ids, tf_idf = tft.tfidf(ids, size)
    constants = {
        "min": tft.min(x), "max": tft.max(pair, reduce_instance_dims=False), "sum": tft.sum(n),
        "size": tft.size(tokens), "mean": tft.mean(pair, reduce_instance_dims=False),
        "var": tft.var(x), "covariance": tft.covariance(pair, tf.float64),
        "pca": tf.abs(tft.pca(pair, 2, tf.float32)), "location": tft.tukey_location(x),
        "scale": tft.tukey_scale(x), "h": tf.stack(tft.tukey_h_params(x)),
        "quantiles": tft.quantiles(x, 5, 0.001), "weighted": tft.quantiles(x, 3, 0.001, weights),
        "histogram": tft.histogram(x, bounds[0])[0], "counts": tft.count_per_key(key)[1],
        "ids": size, "buckets": tft.get_num_buckets_for_transformed_feature(buckets),
        "largest": tft.experimental.ptransform_analyzer([n], Largest(), [tf.int64], [[]])[0],
        "second_phase": tft.max(scaled), "after_a_table": tft.sum(out["id_top"]),
    }  # fmt: skip
    for name, value in constants.items():
        row = tf.reshape(tf.cast(value, tf.float32), [1, -1])
        out[f"constant_{name}"] = tf.reduce_sum(row * tf.range(1.0, tf.size(row) + 1)) + 0 * x
    lists = {
        "ids": ids, "document_ids": document_ids, "tf_idf": tf_idf,
        "bag": tft.bag_of_words(tokens, (1, 2), " "), "ngrams": tft.ngrams(tokens, (2, 2), " "),
        "distinct": tft.deduplicate_tensor_per_row(tokens),
        "aligned": tft.sparse_tensor_left_align(tf.sparse.retain(ids, ids.values > 0)),
        "documents": tft.experimental.document_frequency(ids, size),
        "idf": tft.experimental.idf(ids, size),
        "places": ids.with_values(tft.segment_indices(ids.indices[:, 0])),
    }  # fmt: skip
    for name, value in lists.items():
        out[name] = tft.sparse_tensor_to_dense_with_shape(
            value, [None, 8], tf.zeros([], value.dtype)
        )
    tft.experimental.annotate_sparse_output_shape(ids, [8])
    tft.experimental.annotate_true_sparse_output(ids)
    return out | {
        "number_id": tft.apply_vocabulary(n - 5, numbers),
        "approximate_id": tft.experimental.compute_and_apply_approximate_vocabulary(key, top_k=5),
        "looked_up": tf.cast(table.lookup(key), tf.int64),
        "z": scaled,
        "z_by_key": tft.scale_to_z_score_per_key(x, key),
        "z_by_file": tft.scale_to_z_score_per_key(x, key, key_vocabulary_filename="by_key"),
        "unit": tft.scale_to_0_1(pair, elementwise=True),
        "unit_by_key": tft.scale_to_0_1_per_key(x, key),
        "ranged": tft.scale_by_min_max(x, -2, 2),
        "ranged_by_key": tft.scale_by_min_max_per_key(x, key, -2, 2),
        "gaussian": tft.scale_to_gaussian(x),
        "bucket": buckets,
        "bucket_by_key": tft.bucketize_per_key(x, key, 3, 0.001),
        "fixed_bucket": tft.apply_buckets(x, bounds),
        "interpolated": tft.apply_buckets_with_interpolation(x, bounds),
        "density": tft.estimated_probability_density(x, bounds[0]),
        "hash": tft.hash_strings(word, 10),
        "words": tft.word_count(tokens),
    }


def analyze(source, folder):
    import tensorflow_transform.beam as tft_beam

    with open(source) as file:
        rows = json.load(file)
    kinds = {float: tf.float32, int: tf.int64, str: tf.string}
    spec = {name: tf.io.FixedLenFeature([], kinds[type(value)]) for name, value in rows[0].items()}
    with beam.Pipeline("FnApiRunner") as pipeline, tft_beam.Context(f"{folder}/temp", len(rows)):
        raw = pipeline | beam.Create(rows), tft.DatasetMetadata.from_feature_spec(spec)
        _ = raw | tft_beam.AnalyzeDataset(preprocessing_fn) | tft_beam.WriteTransformFn(folder)
    output = tft.TFTransformOutput(folder)
    columns = {name: tf.constant([row[name] for row in rows], spec[name].dtype) for name in spec}
    found = {name: own.numpy() for name, own in output.transform_raw_features(columns).items()}
    np.savez(f"{folder}/rows.npz", **found)
    domains = output.transformed_domains().items()
    with open(f"{folder}/facts.json", "w") as file:
        public = [
            name
            for module in (tft, tft.experimental)
            for name, value in vars(module).items()
            if type(value) is type(analyze)
        ]
        json.dump({"ids": {n: d.max + 1 for n, d in domains if d.min == 0}, "public": public}, file)


if __name__ == "__main__":
    analyze(*sys.argv[1:])
    os._exit(0)
