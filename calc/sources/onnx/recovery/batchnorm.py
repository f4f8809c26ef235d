"""Exporters fold BatchNorm into the convolution before it. PyTorch runs both, and training keeps both inputs."""

import re
from dataclasses import replace

from calc.core.dtypes import INT64
from calc.core.notes import Note
from calc.core.text import counted
from calc.network.layers import CONVOLUTIONS, NORMALISATIONS, Layer, Origin, Statement, shared_scope
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.frozen_norms import frozen_norms

# The older PyTorch exporter renames the weights that it folded into; tf2onnx and Paddle leave a trace in names.
_FOLDED_NAME = re.compile(r"^onnx::Conv\w*_\d+$|batch_?norm|_bn(_offset|/|$)|weights_fused_bn", re.IGNORECASE)
_FEWEST_THAT_NEED_A_NORM = 8  # convolutions: a shallower network trains well without one
_LEAST_STRIDE = 15  # of a backbone's last stage: 16 or more, less rounding
_OWN_NAME = re.compile(r"(weight|bias|\.[wb]_\d+|BiasAdd/ReadVariableOp.*)$")


def unfold_batchnorm(network: Export, folded: bool | None, training: bool) -> None:
    _drop_spelt_out_statistics(network)
    candidates = [layer for layer in network.of_kind(*CONVOLUTIONS, "Linear") if _has_stored_bias(network, layer)]
    evident = [layer for layer in candidates if _shows_folding(layer)]
    open_cases = [layer for layer in candidates if not _shows_folding(layer) and _could_be_folded(network, layer)]
    if not folded:
        renamed = [layer for layer in open_cases if not _keeps_own_names(layer)]
        open_cases = renamed or ([] if evident else _folded_before_export(network, open_cases, training))
    if not evident and not open_cases:
        return
    chosen = [] if folded is False else evident + (open_cases if folded or not evident else [])
    network.append({layer: [_batchnorm_after(network, layer)] for layer in chosen})
    count = counted(len(chosen), "layer")
    if folded is not None:
        text = f"As asked, BatchNorm runs after {count}."
    elif evident:
        text = f"The export folded BatchNorm into {count}. It is counted as a layer of its own again."
    else:
        text = f"The file doesn't show whether BatchNorm was folded away. It is assumed after {count}."
    network.notes.append(Note(text, guess=folded is None and not evident, setting="batchnorm"))


def _drop_spelt_out_statistics(network: Export) -> None:
    """Without running statistics, as in weight standardisation, the export computes what the kernel does itself."""
    layers = [layer for layer in network.of_kind("BatchNormalization") if network.producer(layer.inputs[3])]
    network.rewrite({layer: [replace(layer, inputs=layer.inputs[:3])] for layer in layers})


def _has_stored_bias(network: Export, layer: Layer) -> bool:
    return len(layer.inputs) == 3 and all(name in network.state_dict for name in layer.inputs[1:])


def _shows_folding(layer: Layer) -> bool:
    if layer.origin.function:
        return "batch_norm" in layer.origin.function
    return bool(_FOLDED_NAME.search(layer.inputs[2])) or layer.inputs[2] == f"{layer.inputs[1]}_bias"


def _keeps_own_names(layer: Layer) -> bool:
    return bool(layer.origin.function or _OWN_NAME.search(layer.inputs[2]))


def _could_be_folded(network: Export, layer: Layer) -> bool:
    """Not a head, not a gate on pooled features, and not normalised already."""
    if layer.kind == "Linear" or set(network.shape(layer.output)[2:]) == {1}:
        return False
    followers = network.consumers(layer.output)
    if any(each.kind in (*NORMALISATIONS, "Transpose", "Reshape") for each in followers):
        return False
    return bool(followers) and not _is_head(network, layer)


def _is_head(network: Export, layer: Layer) -> bool:
    """Its result reaches an output or a detector's decoding, joined to others' at most."""
    joined = network.only_consumer(layer.output, "Concat")
    followers = network.consumers(joined.output) if joined else ()
    return bool(joined) and all(each.kind in ("Reshape", "Transpose") for each in followers)


def _folded_before_export(network: Export, convolutions: list[Layer], training: bool) -> list[Layer]:
    """Deployment code, such as Ultralytics' `fuse()`, folds BatchNorm itself and leaves the weights their names.

    What remains is a deep network without any norm. Inference probably runs it so, but training can't.
    """
    if len(convolutions) < _FEWEST_THAT_NEED_A_NORM or network.of_kind(*NORMALISATIONS) or frozen_norms(network):
        return []
    if any(_precedes_its_activation(network, layer) for layer in convolutions[:1]):
        return []
    likely = training and _shrinks_its_input(network, convolutions) and network.of_kind("Add", "Silu", "HardSwish")
    return (
        convolutions
        if likely or network.assumptions.in_worst_case("BatchNorm that was folded before the export")
        else []
    )


def _precedes_its_activation(network: Export, convolution: Layer) -> bool:
    """Consecutive places in an nn.Sequential leave none for a norm. Fusing leaves a gap, or nests the two."""
    container, _, place = convolution.module.rpartition(".")
    follower = network.only_consumer(convolution.output)
    if not (follower and place.isdigit() and follower.module.rpartition(".")[::2] == (container, str(int(place) + 1))):
        return False
    return sum(layer.module.startswith(f"{container}.") for layer in network.layers) > 2 or not container


def _shrinks_its_input(network: Export, convolutions: list[Layer]) -> bool:
    """As classifiers and detectors do. Networks that restore or enlarge images train without norms."""
    first = network.shape(convolutions[0].inputs[0])[-1]
    return min(network.shape(layer.output)[-1] for layer in convolutions) * _LEAST_STRIDE <= first


def _batchnorm_after(network: Export, layer: Layer) -> Layer:
    weight, bias = layer.inputs[1], network.state_dict[layer.inputs[2]]
    if layer.origin.function and layer.scope and _shows_folding(layer):  # it carries the BatchNorm's scope
        scope, module = layer.scope, weight.rpartition(".")[0] or weight
        feeder = network.producer(layer.inputs[0])
        around = {path for path in (*scope, *(feeder.scope if feeder else ())) if module.startswith(f"{path}.")}
        layer.scope = (*sorted(around, key=len), module)
        name, layer.name = f"{scope[-1]}/BatchNorm", f"{layer.module}/{layer.name.rpartition('/')[2]}"
    else:
        scope, name = (*layer.scope[:-1], f"{layer.module}.bn") if layer.scope else (), f"{layer.name}/BatchNorm"
    if not bias.name.endswith(".bias"):  # the fold made it
        layer.inputs = layer.inputs[:2]
    prefix = scope[-1] if scope else name
    state = [
        network.store(f"{prefix}.{part}", bias.shape, bias.dtype, parameter=part in ("weight", "bias"))
        for part in ("weight", "bias", "running_mean", "running_var")
    ]
    counter = network.store(f"{prefix}.num_batches_tracked", (), INT64, parameter=False)
    output = network.variant(layer.output, "normalised")
    origin = Origin(statements=layer.origin.statements)
    layer.origin = _on_the_line_before(layer, scope)
    return Layer(name, "BatchNormalization", (layer.output, *state, counter), (output,), scope, origin=origin)


def _on_the_line_before(convolution: Layer, batchnorm: tuple[str, ...]) -> Origin:
    """Only the BatchNorm's line is recorded. Where that is like `x = self.bn(x)`, the convolution's was too."""
    origin, depth = convolution.origin, len(shared_scope(convolution.scope, batchnorm))
    if origin.statements and depth < len(batchnorm):
        place, line = origin.statements[depth]
        if f"= self.{batchnorm[depth].rpartition('.')[2]}(" in line:
            return origin._replace(statements=(*origin.statements[:depth], Statement(f"before {place}", line)))
    return origin
