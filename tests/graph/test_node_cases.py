"""ONNX's own test cases for each operator."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest

from calc.graph import load
from calc.runtimes.registry import tensors
from calc.scenario import Scenario


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case.node import collect_testcases

        return collect_testcases(None)


def as_tensor(data):
    """None for a sequence or an absent optional."""
    if isinstance(data, np.ndarray | np.generic):
        return onnx.numpy_helper.from_array(np.asarray(data))
    return data if isinstance(data, onnx.TensorProto) else None


def derived(case, inputs_stored):
    """The case's tensors, with the answers that it declares taken out."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    del model.graph.value_info[:]
    for output in model.graph.output:
        output.ClearField("type")
    shapes = {}
    for declared, data in zip(model.graph.input, case.data_sets[0][0], strict=False):
        if (tensor := as_tensor(data)) is not None and inputs_stored:
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = declared.name
        elif tensor is not None:
            shapes[declared.name] = tuple(tensor.dims)
    return tensors(load(model.SerializeToString()), Scenario(shapes=shapes))


@pytest.mark.parametrize(("inputs_stored", "least_exact"), [(False, 0.8), (True, 0.95)])
def test_no_wrong_shape_is_called_exact(cases, inputs_stored, least_exact):
    wrong, exact = [], Counter()
    for case in cases:
        found = derived(case, inputs_stored)
        for output, data in zip(case.model.graph.output, case.data_sets[0][1], strict=False):
            if (expected := as_tensor(data)) is None:
                continue
            tensor = found[output.name]
            exact[tensor.exact] += 1
            if tensor.exact and tensor.shape != tuple(expected.dims):
                wrong.append((case.name, tensor.shape, expected.dims))
            elif tensor.exact and tensor.value is not None and not tensor.dtype.floating:
                np.testing.assert_array_equal(tensor.value, onnx.numpy_helper.to_array(expected), case.name)
    assert not wrong
    assert exact[True] > least_exact * exact.total() > 1000
