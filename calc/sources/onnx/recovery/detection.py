"""A detector's file ends in decoding and NMS. Training runs neither: its loss reads the heads."""

from math import prod

from calc.core.notes import Note
from calc.network.layers import CONVOLUTIONS, VIEWS, Layer
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.frozen_norms import frozen_norms

_WEIGHTED = (*CONVOLUTIONS, "Linear")
_REARRANGE = frozenset({"Reshape", "Flatten", "Transpose", "Contiguous", "Concat"})
_SELECTIONS = ("NonMaxSuppression", "NonZero")
_FIRST_STAGE_STRIDE = 4


def prepare_for_training(network: Export, guess_frozen: bool) -> None:
    """`guess_frozen` is false where the user has said what is frozen."""
    decoding = _decoding(network)
    if not _is_detector(network, decoding):
        return
    heads = _heads(network, decoding)
    squashed = _ancestors(network, [layer.inputs[0] for layer in decoding if layer.kind == "Sigmoid"], decoding)
    network.scores = tuple(name for name in heads if name in squashed and 4 not in network.shape(name)[-1:])
    network.outputs = heads
    network.prune()
    if network.scores:
        network.loss = "focal" if _shares_heads_between_levels(network) else "binary-cross-entropy"
    network.notes.append(
        Note("This is a detector: training takes its loss from the heads, and decodes no boxes.", guess=True)
    )
    if guess_frozen and frozen_norms(network):
        _freeze_first_stage(network)


def skip_selection(network: Export) -> None:
    """The file's shapes say that every box passes the thresholds. After a trained detector, few do."""
    decoding = _decoding(network)
    if any(layer.kind in _SELECTIONS for layer in decoding) and _is_detector(network, decoding):
        if network.assumptions.in_worst_case("every box passing the detector's thresholds"):
            return
        network.outputs = _heads(network, decoding)
        network.prune()
        text = "Few boxes are taken to pass the detector's thresholds, so decoding them and NMS are left out."
        network.notes.append(Note(text, guess=True, setting="shapes"))


def _decoding(network: Export) -> list[Layer]:
    """The layers after which nothing is learnt."""
    later: dict[Layer, None] = {}
    for layer in reversed(network.layers):
        is_trained = layer.kind in _WEIGHTED and not _integrates_bins(network, layer)
        if not is_trained and all(
            each in later for name in filter(None, layer.outputs) for each in network.consumers(name)
        ):
            later[layer] = None
    return list(reversed(later))


def _integrates_bins(network: Export, layer: Layer) -> bool:
    """A box's side that is predicted as a distribution is decoded by a fixed weighted sum."""
    return (
        bool(network.producer(network.source(layer.inputs[0]), "Softmax")) and 1 in network.shape(layer.inputs[1])[:2]
    )


def _is_detector(network: Export, decoding: list[Layer]) -> bool:
    """It selects among boxes, or computes lists of coordinates from several heads."""
    if not network.of_kind(*CONVOLUTIONS) or not (read := _read_by(network, decoding)):
        return False
    if network.of_kind("NonMaxSuppression"):
        return True
    shapes = [network.shape(name) for layer in decoding for name in layer.outputs if name]
    has_boxes = any(
        (len(shape) == 3 and 4 in shape[1:]) or (len(shape) == 5 and shape[-1] in (2, 4)) for shape in shapes
    )
    return has_boxes and len(read) > 1 and network.graph.sizes.image is not None


def _read_by(network: Export, decoding: list[Layer]) -> list[str]:
    inside = set(decoding)
    read = (*(name for layer in decoding for name in layer.inputs), *network.outputs)
    return [
        name for name in dict.fromkeys(read) if (layer := network.producer(name, *_WEIGHTED)) and layer not in inside
    ]


def _heads(network: Export, decoding: list[Layer]) -> tuple[str, ...]:
    """The last layers' results, as they are once the levels have been flattened and joined."""
    heads = dict.fromkeys(_read_by(network, decoding))
    for layer in decoding:
        if layer.kind in (*_REARRANGE, "Relu") and all(name in heads for name in layer.inputs):
            for name in layer.inputs:
                heads.pop(name, None)
            heads[layer.output] = None
    return tuple(heads)


def _ancestors(network: Export, tensors: list[str], decoding: list[Layer]) -> set[str]:
    """The tensors that these are parts or rearrangements of."""
    found = set(tensors)
    for layer in reversed(decoding):
        if layer.kind in VIEWS | _REARRANGE and not found.isdisjoint(layer.outputs):
            found.update(layer.inputs)
    return found


def _shares_heads_between_levels(network: Export) -> bool:
    """RetinaNet's design, whose heirs keep its focal loss. YOLO's have a head for each level."""
    return any(len(network.consumers(layer.inputs[1])) > 1 for layer in network.of_kind(*CONVOLUTIONS))


def _freeze_first_stage(network: Export) -> None:
    """Frozen norms mean a pretrained backbone. torchvision and Detectron2 then freeze its stem and first stage too.

    Detectors with attention mostly come from transformers, which leaves a timm backbone's convolutions to learn.
    """
    if network.of_kind("Attention", "LayerNormalization"):
        text = "All of the backbone's convolutions are taken to learn. If its first stage is frozen, set freeze."
        network.notes.append(Note(text, guess=True, setting="freeze"))
        return
    if network.assumptions.in_worst_case("a backbone that learns from its first layer"):
        return
    convolutions = network.of_kind(*CONVOLUTIONS)
    least = prod(network.shape(convolutions[0].inputs[0])[2:]) // (2 * _FIRST_STAGE_STRIDE**2)
    coarser = next((layer for layer in convolutions if prod(network.shape(layer.output)[2:]) < least), convolutions[0])
    before = network.layers[: network.layers.index(coarser)]
    sums = [
        index for index, layer in enumerate(before) if layer.kind == "Add" and all(map(network.producer, layer.inputs))
    ]
    if sums:
        network.freeze(name for layer in before[: sums[-1]] for name in layer.inputs)
        last = before[sums[-1]]
        text = f"The backbone is taken to be frozen up to {last.module or last.name}, as is usual with frozen norms."
        text += " Set freeze to none if all of it learns."
        network.notes.append(Note(text, guess=True, setting="freeze"))
