"""LoRA as PEFT adds it: float32 adapters beside the modules that are named, and everything else frozen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import prod

from calc.core.dtypes import FLOAT32
from calc.core.errors import Error, did_you_mean
from calc.core.notes import Note
from calc.core.text import counted
from calc.network.adaptations import inner_linears
from calc.network.draft import Draft
from calc.network.layers import NUMBER, Layer
from calc.scenario import ALL_LINEAR

_LINEAR = {"outputs_axis": 0}


def add_lora(network: Draft, rank: int, targets: str | None, frozen: Iterable[str] = (), dropout: bool = False) -> None:
    """`targets` is PEFT's target_modules, with commas. The `frozen` weights get no adapter."""
    names = () if targets in (None, ALL_LINEAR) else tuple(filter(None, map(str.strip, (targets or "").split(","))))
    adapters = _Adapters(network, rank, names, dropout)
    linears = network.of_kind("Linear") if names else inner_linears(network, "LoRA adapts")
    left_out = {*frozen}
    network.freeze(network.state_dict)
    chosen = [each for each in linears if adapters.wants(each.module or each.name) and each.inputs[1] not in left_out]
    network.append({layer: adapters.beside(layer) for layer in chosen})
    network.rewrite({layer: [adapters.merged_into(layer)] for layer in network.of_kind("Router", "Experts")})
    for name in network.idle_linears:
        if adapters.wants(name.removesuffix(".weight")):
            adapters.pair(name, name.removesuffix(".weight"), *network.state_dict[name].shape, unused=True)
    adapters.check_names()
    text = f"LoRA of rank {rank} trains beside {counted(len({each.inputs[1] for each in chosen}), 'Linear layer')}"
    if any(".lora_" in name for layer in network.of_kind("Experts") for name in layer.inputs):
        text += ", and on the experts, of which PEFT keeps an adapted copy"
    network.notes.append(Note(f"{text}. All else is frozen."))


@dataclass
class _Adapters:
    network: Draft
    rank: int
    names: Sequence[str]  # none for all-linear
    dropout: bool
    _pairs: dict[str, tuple[str, str]] = field(default_factory=dict)  # A and B, by the weight that they adapt
    _matched: set[str] = field(default_factory=set)
    _known: dict[str, None] = field(default_factory=dict)

    def wants(self, module: str) -> bool:
        self._known[module.rpartition(".")[2]] = None
        matched = {name for name in self.names if f".{module}".endswith(f".{name}")}
        self._matched |= matched
        return bool(matched) or not self.names

    def check_names(self) -> None:
        """PEFT passes over a name that matches nothing, so that one list serves many models."""
        if unmatched := [name for name in self.names if name not in self._matched]:
            text = f"The model has no Linear layer named {unmatched[0]!r}.{did_you_mean(unmatched[0], self._known)}"
            if not self._matched:
                raise Error(f"{text} Set lora_targets to {ALL_LINEAR}, or some of {', '.join([*self._known][:12])}.")
            self.network.notes.append(Note(f"{text} PEFT passes over such a name.", setting="lora_targets"))

    def pair(
        self, weight: str, module: str, outputs: int, inputs: int, copies: int = 1, *, unused: bool = False
    ) -> tuple[str, str]:
        if weight not in self._pairs:
            network, rank = self.network, self.rank * copies
            down = network.store(f"{module}.lora_A.weight", (rank, inputs), FLOAT32)
            up = network.store(f"{module}.lora_B.weight", (outputs, rank), FLOAT32)
            network.state_dict |= {
                name: replace(network.state_dict[name], keeps_type=True, unused=unused) for name in (down, up)
            }
            self._pairs[weight] = down, up
        return self._pairs[weight]

    def beside(self, base: Layer) -> list[Layer]:
        """(result + B(A(x.float())) * scale).to(result.dtype). Beside quantised weights the cast comes first."""
        weight, axis = self.network.state_dict[base.inputs[1]], base.attributes["outputs_axis"]
        down, up = self.pair(weight.name, base.module or base.name, weight.shape[axis], weight.shape[1 - axis])
        layers: list[Layer] = []

        def call(part: str, kind: str, *inputs: str) -> str:
            output, attributes = self.network.variant(base.output, part), _LINEAR if kind == "Linear" else {}
            layers.append(Layer(f"{base.name}/lora_{part}", kind, inputs, (output,), base.scope, attributes))
            return output

        quantised = weight.quantised and not weight.expands and self.network.prequantised != "fp8"  # PEFT's own layer
        result = call("clone", "Clone", base.output) if quantised else base.output
        x = call("upcast", "UpcastUnlessAutocast" if quantised else "Upcast", base.inputs[0])
        x = call("dropout", "Dropout", x) if self.dropout else x
        scaled = call("scale", "Mul", call("B", "Linear", call("A", "Linear", x, down), up), NUMBER)
        if quantised:
            call("add", "Add", result, call("downcast", "ToLinearType", scaled))
        else:
            call("downcast", "ToLinearType", call("add", "Add", result, scaled))
        return layers

    def merged_into(self, layer: Layer) -> Layer:
        """Experts and routers hold bare parameters, which PEFT finds under the names that they had as Linear layers."""
        factors: list[str] = []
        for position, names in layer.attributes["once_linear"]:
            weight = self.network.state_dict[layer.inputs[position]]
            count = sum(self.wants(f"{layer.module.removesuffix('.' + name)}.{name}") for name in names)
            *experts, outputs, inputs = weight.shape
            module, copies = weight.name.removesuffix(".weight"), count * prod(experts)
            factors += self.pair(weight.name, module, outputs, inputs, copies) if count else (NUMBER, NUMBER)
        return replace(layer, inputs=(*layer.inputs, *factors))
