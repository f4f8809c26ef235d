"""Write the reference models' ONNX graphs, without their weights, to data/reference/."""

import io
import warnings

import onnx
import torch

from calc.bundled import DATA
from calibrate.models import BUILDERS
from calibrate.references import REFERENCES

LARGEST_KEPT_BYTES = 64  # shapes and scalars stay


def export(name):
    reference = REFERENCES[name]
    torch.manual_seed(0)
    model = BUILDERS[name]().eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) * 0.01)  # the exporter merges weights that are equal
    example = torch.zeros(reference.input_shape(1), dtype=torch.long if reference.sequence else torch.float32)
    axes = ["batch", None, "height", "width"] if reference.image else ["batch", reference.sequence and "sequence"]
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (example,),
            file,
            dynamo=False,
            opset_version=17,
            input_names=["input"],
            output_names=["logits"],
            dynamic_axes={"input": {axis: label for axis, label in enumerate(axes) if label}},
        )
    return without_weights(onnx.load_from_string(file.getvalue()), f"{name}.onnx.data")


def without_weights(graph, absent_file):
    offset = 0
    for tensor in graph.graph.initializer:
        if (length := len(tensor.raw_data)) > LARGEST_KEPT_BYTES:
            onnx.external_data_helper.set_external_data(tensor, absent_file, offset, length)
            tensor.ClearField("raw_data")
            offset += length
    return graph


if __name__ == "__main__":
    for name in REFERENCES:
        (DATA / "reference" / f"{name}.onnx").write_bytes(export(name).SerializeToString())
