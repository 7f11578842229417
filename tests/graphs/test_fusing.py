"""Chains of one form run as one matrix, and give what they give apart."""

import collections

import numpy as np
import pytest
import tensorflow as tf

from shardmill.graphs.fusing import fused
from shardmill.graphs.lowering import batch_input
from shardmill.graphs.numpy.backend import NumpyBackend
from shardmill.graphs.plan import Builder
from shardmill.graphs.tf.backend import TensorFlowBackend
from shardmill.graphs.values import to_array, to_tensor
from shardmill.schemas.dtypes import FLOAT32, INT64
from shardmill.schemas.features import Feature
from shardmill.transforms.step import StepInput
from shardmill.transforms.steps import STEPS
from tests.building import build_data, rows_of
from tests.graphs.step_cases import awkward_values


def plan_of(count):
    """A plan for columns of two dtypes, whose chains part ways; and its inputs."""
    g, outputs, inputs = Builder(), {}, {}
    for at in range(count):
        feature = Feature(f"x{at}", FLOAT32 if at % 4 else INT64, nullable=(0,))
        inputs[f"x{at}_values"] = values = awkward_values(feature.dtype, at)
        inputs[f"x{at}_valid_0"] = np.arange(len(values)) % (at + 2) > 0
        batch = batch_input(g, feature.name, feature)
        last = [("log1p", {}), ("rescale", at + 0.1), ("bucketize", [0, at + 1])][at % 3]
        for name, arguments in [("impute", at), ("clip", [0, 2 + at]), last]:
            step, given = STEPS[name].model_validate(arguments), StepInput(feature)
            batch, feature = step.lower(g, given, batch), step.output(given)
        outputs[f"y{at}"] = batch.values
        outputs |= {f"fault{at}": rows for rows in batch.faults.values()}
    return g.plan(outputs), inputs


def bits(outputs):
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in outputs.items()}


@pytest.mark.parametrize("least", [2, 5, 9])
def test_a_fused_plan_gives_the_same_bits_on_both_backends(least):
    plan, inputs = plan_of(24)
    expected, joined = bits(NumpyBackend().function(plan)(inputs)), fused(plan, inputs, least)
    assert bits(NumpyBackend().function(joined)(inputs)) == expected
    traced = tf.function(TensorFlowBackend().function(joined), autograph=False)
    made = traced({name: to_tensor(values) for name, values in inputs.items()})
    assert bits({name: to_array(tensor) for name, tensor in made.items()}) == expected


def test_more_columns_add_no_arithmetic():
    def counts(count):
        plan, inputs = plan_of(count)
        ops = collections.Counter(node.op for node in fused(plan, inputs, 2).nodes)
        return [ops[op] for op in ("where", "less", "log1p", "multiply")]

    assert counts(48) == counts(480)


@pytest.mark.slow
def test_a_wide_tables_transform_fn_takes_any_of_its_features(tmp_path):
    import tensorflow_transform as tft

    random = np.random.default_rng(0)
    data = {f"x{at}": random.random(5, np.float32) for at in range(71)}
    steps = {name: ["log1p", "z_score"] for name in data}
    dataset = build_data(tmp_path, data, transforms=steps, label="x0")
    output, rows = tft.TFTransformOutput(dataset.directory), rows_of(dataset)
    for names in [list(data), ["x3", "x70"]]:
        made = output.transform_raw_features({n: tf.constant(data[n]) for n in names})
        assert {n: list(made[n].numpy()) for n in made} == {n: [r[n] for r in rows] for n in names}
