"""Models for those who have no file: a gallery of well-known ones, and a network typed as its layer widths."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from onnx import TensorProto, helper

from calc.bundled import DATA
from calc.errors import Error, did_you_mean
from calc.graph.loading import load
from calc.graph.model import Model
from calc.scenario import LARGEST_EXTENT
from calc.thousands import ungroup_extents

_MOST_WIDTHS = 1000


@cache
def _titles() -> Mapping[str, str]:
    """By short name, which is the file's."""
    lines = (DATA / "gallery" / "titles.csv").read_text(encoding="utf-8").splitlines()[1:]
    return {name: title for name, _, title in (line.partition(",") for line in lines)}


def gallery() -> dict[str, Path]:
    """The bundled graphs without weights, by title. The first is the opening example."""
    return {title: DATA / "gallery" / f"{name}.onnx" for name, title in _titles().items()}


def gallery_names() -> tuple[str, ...]:
    return tuple(_titles())


def example(name: str) -> Model:
    """A model from the gallery, by its title or short name: `ResNet-50`, `resnet50`, `bert`."""
    typed = _plain(name)
    spellings = {short: (_plain(short), _plain(title)) for short, title in _titles().items()}
    matches = [short for short, known in spellings.items() if typed in known] or [
        short for short, known in spellings.items() if len(typed) > 2 and any(typed in each for each in known)
    ]
    if len(matches) > 1:
        raise Error(f"{name!r} could be {' or '.join(matches)}. Choose one.")
    if not matches:
        raise Error(f"The gallery has no {name!r}.{did_you_mean(name, spellings)} Choose from {', '.join(spellings)}.")
    title = _titles()[matches[0]]
    return load(gallery()[title], title)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def mlp(widths: str | Sequence[int]) -> Model:
    """Fully connected layers with a ReLU between each two, from widths such as `6400, 100, 1500` or `784-256-10`."""
    sizes = _widths(widths)
    nodes, weights, flowing = [], [], "input"
    for layer, (before, after) in enumerate(pairwise(sizes), 1):
        if layer > 1:
            nodes.append(helper.make_node("Relu", [flowing], [f"relu{layer - 1}"], f"/relu{layer - 1}/Relu"))
            flowing = f"relu{layer - 1}"
        parameters = {f"fc{layer}.weight": (after, before), f"fc{layer}.bias": (after,)}
        weights += [
            TensorProto(name=name, dims=shape, data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL)
            for name, shape in parameters.items()
        ]
        nodes.append(helper.make_node("Gemm", [flowing, *parameters], [f"fc{layer}"], f"/fc{layer}/Gemm", transB=1))
        flowing = f"fc{layer}"
    first = helper.make_tensor_value_info("input", TensorProto.FLOAT, ("batch", sizes[0]))
    last = helper.make_tensor_value_info(flowing, TensorProto.FLOAT, ("batch", sizes[-1]))
    graph = helper.make_graph(nodes, "mlp", [first], [last], weights)
    proto = helper.make_model(graph, producer_name="pytorch", opset_imports=[helper.make_opsetid("", 17)])
    return load(proto.SerializeToString(), f"MLP {'-'.join(map(str, sizes))}")


def _widths(widths: str | Sequence[int]) -> list[int]:
    text = widths if isinstance(widths, str) else ";".join(map(str, widths))
    text = ungroup_extents(text.strip().strip("[]()\ufeff").lower())
    words = re.split(r"[\s,;x×*→>]+", re.sub(r"[-–]+(?!\d)|(?<=\d)[-–]", " ", text).strip(" ,;"))  # a dash, or a minus
    if not 2 <= len(words) <= _MOST_WIDTHS or not all(re.fullmatch(r"[0-9]{1,10}", word) for word in words):
        raise Error(f"{widths!r} is not a list of layer widths. Give two or more whole numbers, like 6400, 100, 1500.")
    sizes = [int(word) for word in words]
    if not all(1 <= size <= LARGEST_EXTENT for size in sizes):
        raise Error(f"Each layer's width must be from 1 to {LARGEST_EXTENT:,}. Correct {widths!r}.")
    return sizes
