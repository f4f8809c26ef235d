"""A product with a stored matrix is a Linear, bias included; a lookup in one is an Embedding."""

from dataclasses import replace

from calc.network.layers import NUMBER, Layer
from calc.sources.onnx.recovery.export import Export


def recover_linears(network: Export) -> None:
    replacements: dict[Layer, list[Layer]] = {}
    for layer in network.of_kind("MatMul", "Gemm"):
        weight, outputs_axis = layer.inputs[1], 0 if layer.attributes.get("transB") else 1
        if transpose := network.producer(weight, "Transpose"):
            weight, outputs_axis = transpose.inputs[0], 1 - outputs_axis
        if weight not in network.state_dict or len(network.shape(weight)) != 2 or layer.attributes.get("transA"):
            continue
        last, bias = (layer, layer.inputs[2]) if len(layer.inputs) > 2 else _bias_after(network, layer)
        inputs = (layer.inputs[0], weight, bias)
        attributes = {"outputs_axis": outputs_axis}
        replacements[last] = [replace(layer, kind="Linear", inputs=inputs, outputs=last.outputs, attributes=attributes)]
    for layer in network.of_kind("Gather"):
        table = network.state_dict.get(layer.inputs[0])
        if table and table.trainable and len(table.shape) == 2 and not layer.attributes.get("axis"):
            replacements[layer] = [replace(layer, kind="Embedding")]
    network.rewrite(replacements)


def _bias_after(network: Export, product: Layer) -> tuple[Layer, str]:
    if (add := network.only_consumer(product.output, "Add")) and add.origin.name == product.origin.name:
        for operand in add.inputs:
            computed_for_it = add.scope == product.scope and operand not in (product.output, NUMBER)
            if (operand in network.state_dict or computed_for_it) and len(network.shape(operand)) == 1:
                return add, operand
    return product, NUMBER
