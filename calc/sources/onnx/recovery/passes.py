"""Run the passes in order."""

from collections import Counter

from calc.scenario import Scenario
from calc.sources.onnx.graph import SizedGraph
from calc.sources.onnx.recovery.attention import recover_attention
from calc.sources.onnx.recovery.batchnorm import unfold_batchnorm
from calc.sources.onnx.recovery.copies import restore_copies
from calc.sources.onnx.recovery.dropout import restore_dropout
from calc.sources.onnx.recovery.export import Export
from calc.sources.onnx.recovery.frozen_norms import freeze_norms
from calc.sources.onnx.recovery.fusion import fuse_kernels
from calc.sources.onnx.recovery.in_place import mark_in_place
from calc.sources.onnx.recovery.linear import recover_linears
from calc.sources.onnx.recovery.locals import guessed_variables
from calc.sources.onnx.recovery.lowering import lower, resolve_arguments
from calc.sources.onnx.recovery.tying import is_decoder, tie_embeddings
from calc.sources.onnx.recovery.variables import recorded_variables


def recover(graph: SizedGraph, scenario: Scenario, worst_case: bool) -> Export:
    network = lower(graph)
    network.assumptions.worst_case = worst_case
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
