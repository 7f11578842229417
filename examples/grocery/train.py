"""Tells fruit apart, as examples/grocery/spec.yaml builds them.

python examples/grocery/train.py out/grocery
"""

import sys

import keras

import shardmill


def main(path: str) -> None:
    dataset = shardmill.open(path)
    train = dataset.load("train", batch_size=8, shuffle=True, label=True)
    test = dataset.load("test", batch_size=32, label=True)

    keras.utils.set_random_seed(0)
    image = keras.Input(train.element_spec[0]["image"].shape[1:], name="image")
    hidden = keras.layers.Conv2D(32, 3, strides=2, activation="relu")(image)
    hidden = keras.layers.Conv2D(64, 1, activation="relu")(hidden)
    hidden = keras.layers.GlobalAveragePooling2D()(hidden)
    scores = keras.layers.Dense(dataset.num_ids("label"), activation="softmax")(hidden)
    model = keras.Model({"image": image}, scores)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    history = model.fit(train, epochs=30, shuffle=False, verbose=0).history
    print(f"Train accuracy: {history['acc'][-1]:.4f}")
    print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
