"""A contender: writes clicks, untransformed, with the loop that the TFRecord guide teaches.

python -m benchmarks.writer_loop CSV OUTPUT
"""

import csv
import os
import sys

import tensorflow as tf

from benchmarks.clicks import TOKENS


def main(source: str, output: str) -> None:
    os.makedirs(output)
    tokens = set(TOKENS)
    with (
        open(source, newline="") as file,
        tf.io.TFRecordWriter(f"{output}/train.gz", "GZIP") as writer,
    ):
        for row in csv.DictReader(file):
            features = {
                name: tf.train.Feature(bytes_list=tf.train.BytesList(value=[cell.encode()]))
                if name in tokens
                else tf.train.Feature(int64_list=tf.train.Int64List(value=[int(cell)]))
                for name, cell in row.items()
                if cell
            }
            example = tf.train.Example(features=tf.train.Features(feature=features))
            writer.write(example.SerializeToString())


if __name__ == "__main__":
    main(*sys.argv[1:])
