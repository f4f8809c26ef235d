"""Run the passes in order. The result holds no sizes, so it is kept for the next batch."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from calc.errors import Error
from calc.graph import SizedGraph, at_sizes
from calc.layers.adaptations import add_lora, cut_after, freeze_through, keep_cache, quantise
from calc.layers.attention import recover_attention
from calc.layers.batchnorm import unfold_batchnorm
from calc.layers.copies import restore_copies
from calc.layers.detection import prepare_for_training, skip_selection
from calc.layers.dropout import restore_dropout
from calc.layers.frozen_norms import freeze_norms
from calc.layers.in_place import mark_in_place
from calc.layers.kernels import fuse_kernels
from calc.layers.lifetimes import releases
from calc.layers.linear import recover_linears
from calc.layers.lowering import lower
from calc.layers.network import Network
from calc.layers.tying import tie_embeddings
from calc.notes import Note
from calc.scenario import NOTHING_FROZEN, Scenario


class Choices(NamedTuple):
    """The fields of a Scenario that change the layers."""

    training: bool
    batchnorm: bool | None
    attention: str | None
    tied_embeddings: bool | None
    dropout: bool | None
    cut: str | None
    freeze: str | None
    lora: int | None
    quantize: str | None
    kv_cache: bool | None
    shapes_given: bool  # for tensors other than the inputs
    worst_case: bool


@dataclass(frozen=True)
class _Structure:
    """A graph that equals the same model at other sizes, as long as they take the same branches."""

    nodes: int  # their id, which is not reused while `graph` holds them
    graph: SizedGraph = field(compare=False)


def recover(graph: SizedGraph, scenario: Scenario, worst_case: bool = False) -> Network:
    """The network is shared between callers: don't change it."""
    shapes_given = not scenario.shapes.keys() <= set(graph.inputs)
    choices = Choices._make([*(getattr(scenario, name) for name in Choices._fields[:-2]), shapes_given, worst_case])
    return _run_passes(_Structure(id(graph.nodes), graph), choices)


@lru_cache(maxsize=16)
def _run_passes(structure: _Structure, choices: Choices) -> Network:
    network = lower(_at_default_sizes(structure.graph))
    network.doubts.worst_case = choices.worst_case
    recover_linears(network)
    recover_attention(network, choices.attention)
    fuse_kernels(network)
    freeze_norms(network)
    unfold_batchnorm(network, choices.batchnorm, choices.training)
    restore_copies(network)
    tie_embeddings(network, choices.tied_embeddings)
    mark_in_place(network, choices.training)
    if choices.training:
        restore_dropout(network, choices.dropout)
    _note_idle_overrides(network, choices)
    _make_names_unique(network)
    if choices.freeze and choices.freeze != NOTHING_FROZEN:
        freeze_through(network, choices.freeze)
    if choices.cut:
        cut_after(network, choices.cut)
    elif choices.training:
        prepare_for_training(network, guess_frozen=not (choices.freeze or choices.lora))
    elif not choices.shapes_given:
        skip_selection(network)
    if choices.lora:
        add_lora(network, choices.lora)
    if choices.quantize:
        quantise(network, choices.quantize)
    if not choices.training:
        keep_cache(network, choices.kv_cache)
    network.releases = releases(network)
    return network


def _at_default_sizes(graph: SizedGraph) -> SizedGraph:
    """So that the network is the same whichever sizes were asked first."""
    try:
        default = at_sizes(graph.model, Scenario())
    except Error:
        return graph
    return default if default.nodes is graph.nodes else graph


def _note_idle_overrides(network: Network, choices: Choices) -> None:
    answered = {note.setting for note in network.notes}
    for setting in ("batchnorm", "attention", "tied_embeddings", "dropout"):
        if getattr(choices, setting) and setting not in answered:
            network.notes.append(Note(f"Setting {setting} changes nothing in this model and mode.", setting=setting))


def _make_names_unique(network: Network) -> None:
    seen: Counter[str] = Counter()
    for layer in network.layers:
        seen[layer.name] += 1
        if seen[layer.name] > 1:
            layer.name = f"{layer.name}#{seen[layer.name]}"
