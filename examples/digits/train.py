"""Recognises spoken digits, as examples/digits/spec.yaml builds them.

python examples/digits/train.py out/digits
"""

import sys

import keras

import shardmill


def main(path: str) -> None:
    dataset = shardmill.open(path)
    # Clips differ in length, so each batch is padded to its longest. A mask marks real frames.
    train, test = (
        dataset.load(
            split,
            batch_size=16,
            shuffle=split == "train",
            features=["audio"],
            label=True,
            pad="longest",
            masks=True,
        )
        for split in ("train", "test")
    )

    keras.utils.set_random_seed(0)
    inputs = {
        name: keras.Input(spec.shape[1:], dtype=spec.dtype.name, name=name)
        for name, spec in train.element_spec[0].items()
    }
    hidden = keras.layers.Conv1D(64, 5, padding="same", activation="relu")(inputs["audio"])
    hidden = keras.layers.GlobalAveragePooling1D()(hidden, mask=inputs["audio$mask"])
    scores = keras.layers.Dense(dataset.num_ids("digit"), activation="softmax")(hidden)
    model = keras.Model(inputs, scores)
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
    history = model.fit(train, epochs=25, shuffle=False, verbose=0).history
    print(f"Train accuracy: {history['acc'][-1]:.4f}")
    print(f"Test accuracy: {model.evaluate(test, verbose=0)[1]:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
