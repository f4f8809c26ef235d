"""Run the passes in order."""

from collections import Counter

from calc.graph.model import SizedGraph
from calc.graph.recovery.attention import recover_attention
from calc.graph.recovery.batchnorm import unfold_batchnorm
from calc.graph.recovery.copies import restore_copies
from calc.graph.recovery.dropout import restore_dropout
from calc.graph.recovery.export import Export
from calc.graph.recovery.frozen_norms import freeze_norms
from calc.graph.recovery.fusion import fuse_kernels
from calc.graph.recovery.in_place import mark_in_place
from calc.graph.recovery.linear import recover_linears
from calc.graph.recovery.locals import guessed_variables
from calc.graph.recovery.lowering import lower, resolve_arguments
from calc.graph.recovery.tying import is_decoder, tie_embeddings
from calc.graph.recovery.variables import recorded_variables
from calc.scenario import Scenario


def recover(graph: SizedGraph, scenario: Scenario, worst_case: bool) -> Export:
    network = lower(graph)
    network.doubts.worst_case = worst_case
    recover_linears(network)
    recover_attention(network, scenario.attention)
    fuse_kernels(network)
    freeze_norms(network)
    unfold_batchnorm(network, scenario.batchnorm, scenario.training)
    restore_copies(network)
    tie_embeddings(network, scenario.tied_embeddings)
    mark_in_place(network, scenario.training)
    if scenario.training:
        restore_dropout(network, scenario.dropout)
    _make_names_unique(network)
    resolve_arguments(network)
    network.is_decoder = not scenario.training and is_decoder(network)
    network.variable_readers = [recorded_variables, guessed_variables]
    return network


def _make_names_unique(network: Export) -> None:
    seen: Counter[str] = Counter()
    for layer in network.layers:
        seen[layer.name] += 1
        if seen[layer.name] > 1:
            layer.name = f"{layer.name}#{seen[layer.name]}"
