"""Learns which items to show first, from the searches that examples/ranking/spec.yaml builds.

python examples/ranking/train.py out/ranking out/ranking_model
"""

import sys

import keras
import numpy as np

import shardmill

_NUMBERS = ["relative_price", "taste", "item_rate"]
FEATURES = ["item", "liked", *_NUMBERS]


def make_model(dataset: shardmill.Dataset) -> keras.Model:
    inputs = {name: keras.Input((), name=name) for name in _NUMBERS}
    inputs["item"] = keras.Input((), dtype="int64", name="item")
    inputs["liked"] = keras.Input((50,), dtype="int64", name="liked")
    embedding = keras.layers.Embedding(dataset.num_ids("item"), 8)
    item, liked = embedding(inputs["item"]), keras.ops.mean(embedding(inputs["liked"]), axis=1)
    numbers = keras.ops.stack([inputs[name] for name in _NUMBERS], axis=1)
    hidden = keras.layers.Dense(16, "relu")(keras.layers.concatenate([item * liked, numbers]))
    return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))


def main(path: str, model_path: str) -> None:
    dataset = shardmill.open(path)
    keras.utils.set_random_seed(0)
    model = make_model(dataset)
    model.compile(keras.optimizers.Adam(0.01), "binary_crossentropy")
    train = dataset.load(
        "train", batch_size=256, shuffle=True, features=FEATURES, label=True, weight="weight"
    )
    model.fit(train, epochs=4, shuffle=False, verbose=2)

    test = dataset.to_pandas("test", features=["search", "clicked"])
    rows = dataset.load("test", batch_size=1024, features=FEATURES)
    test["score"] = model.predict(rows, verbose=0)[:, 0]
    test = test[test.groupby("search").clicked.transform("any")]
    firsts = test.loc[test.groupby("search").score.idxmax()]
    print(f"Clicks on the first item: {np.mean(firsts.clicked):.3f}")
    print(f"Clicks on any one item: {np.mean(test.clicked):.3f}")
    dataset.export(model, model_path, features=FEATURES)


if __name__ == "__main__":
    main(*sys.argv[1:])
