"""A contender: writes clicks, untransformed, with a builder of TensorFlow Datasets.

It has no missing values, so blanks are -1 or empty. It shuffles, and doesn't compress.

    python -m benchmarks.tfds_builder CSV OUTPUT
"""

import csv
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from benchmarks.clicks import INTEGERS, LABEL, TOKENS


def rows(source: str) -> Iterator[tuple[int, dict[str, Any]]]:
    with open(source, newline="") as file:
        for number, row in enumerate(csv.DictReader(file)):
            yield number, row | {name: int(row[name] or -1) for name in (LABEL, *INTEGERS)}


def main(source: str, output: str) -> None:
    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # It would look for a prepared copy.
    features = dict.fromkeys([LABEL, *INTEGERS], np.int64) | dict.fromkeys(TOKENS, np.str_)
    tfds.dataset_builders.store_as_tfds_dataset(
        name="clicks",
        version="1.0.0",
        features=tfds.features.FeaturesDict(features),
        split_datasets={"train": rows(source)},
        data_dir=output,
        download_config=tfds.download.DownloadConfig(try_download_gcs=False),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
