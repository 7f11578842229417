"""Rates film reviews, as examples/imdb/spec.yaml builds them, and serves the model on raw text.

python examples/imdb/train.py out/imdb out/imdb-served
"""

import sys

import keras
import tensorflow as tf

import shardmill


def main(path: str, export: str = "out/imdb-served") -> None:
    dataset = shardmill.open(path)
    train = dataset.load("train", batch_size=16, shuffle=True, label=True)
    test = dataset.load("test", batch_size=256, label=True)

    keras.utils.set_random_seed(0)
    ids = keras.Input(train.element_spec[0]["text"].shape[1:], dtype="int64", name="text")
    # One more id than there are tokens, for those that `train` doesn't have.
    words = keras.layers.Embedding(dataset.num_ids("text"), 16, mask_zero=True)(ids)
    score = keras.layers.Dense(1, activation="sigmoid")(
        keras.layers.GlobalAveragePooling1D()(words)
    )
    model = keras.Model({"text": ids}, score)
    model.compile(keras.optimizers.Adam(0.02), "binary_crossentropy", metrics=["acc"])
    history = model.fit(train, epochs=10, shuffle=False, verbose=0).history
    print(f"Train accuracy: {history['acc'][-1]:.4f}")
    print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.4f}")

    dataset.export(model, export)
    served = tf.saved_model.load(export)
    reviews = ["A GREAT film.<br />I loved it!", "The worst plot, and bad acting."]
    scores = served.signatures["serving_default"](text=tf.constant(reviews))["output_0"]
    for review, (rating,) in zip(reviews, scores.numpy(), strict=True):
        print(f"{review} Rating: {rating:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
