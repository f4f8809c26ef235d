"""How a checkpoint stores each module: by its tensors' headers where there are any, else by its method's own rules."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from calc.core.errors import Error
from calc.sources.transformers.checkpoint import Checkpoint, StoredModule
from calc.sources.transformers.config import Config
from calc.sources.transformers.names import Modules, canonical

Kind = Literal["linear", "experts", "tower", "head"]

_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers", "exclude_modules")
_KNOWN = "bitsandbytes, gptq, awq, fp8, mxfp4, compressed-tensors and ModelOpt"
_INTEGER_BITS = (2, 3, 4, 8)


class Scheme(NamedTuple):
    format: str  # of `runtimes.pytorch.weights.FORMATS`
    tile: tuple[int, int] = (1, 0)  # the outputs and inputs that share a scale; 0 for the format's usual number
    stored_bits: float = 0  # for each weight, scales included, where a header says


@dataclass(frozen=True, eq=False)
class Quantisation:
    method: str
    usual: Scheme | None  # of the modules that no rule names
    rules: Sequence[tuple[Modules, Scheme | None]] = ()  # the first that names a module decides
    kinds: Sequence[Kind] = ("linear", "experts")  # what `usual` applies to
    fp8_cache: bool = False  # it brings scales for its KV cache, so vLLM keeps that in fp8
    stored: Mapping[str, StoredModule] = field(default_factory=dict)

    def scheme(self, module: str, kind: Kind, elements: int) -> Scheme | None:
        """None where the module is left in full precision."""
        name = canonical(module)
        # Stacked here, the experts' gate and up projections are apart in most checkpoints.
        parts = [name.replace("gate_up_proj", each) for each in ("gate_proj", "up_proj")] * (".experts.gate_up" in name)
        ruled = (scheme for modules, scheme in self.rules if any(each in modules for each in (name, *parts)))
        scheme = next(ruled, self.usual if kind in self.kinds else None)
        found = [self.stored[each] for each in (name, *parts) if each in self.stored]
        if not found:
            return scheme
        bits = round(8 * sum(each.weight_bytes for each in found) / elements)
        if bits > 8:  # by size, since bitsandbytes may keep its packed weights in a float type
            return None
        if scheme is None or bits != _bits_of(scheme):
            scheme = Scheme("fp8" if found[0].dtype.startswith("F8") else _integers(bits, 0).format)
        return scheme._replace(stored_bits=8 * sum(each.total_bytes for each in found) / elements)


def quantisation_of(checkpoint: Checkpoint) -> Quantisation | None:
    section = checkpoint.config.quantisation_section()
    if checkpoint.sidecar and section.text("quant_method").lower() in ("", "modelopt"):
        inner = checkpoint.sidecar.section("quantization")
        section = replace(inner, values={**section.values, **checkpoint.sidecar.values, **inner.values})
    if not section.values:
        return None
    method = "modelopt" if section.get("quant_algo") else section.text("quant_method").lower()
    method = "bitsandbytes" if section.flag("load_in_4bit") or section.flag("load_in_8bit") else method
    try:
        if method not in _METHODS:
            raise _UnknownFormat
        found = _METHODS[method](section)
    except _UnknownFormat as unknown:
        if not any(each.quantised for each in checkpoint.modules.values()):
            raise Error(
                f"The checkpoint is quantised with {method or 'an unnamed method':.40}{unknown!s:.40}. From a config "
                f"alone, {_KNOWN} are known. Give its Hub id or its folder with the safetensors."
            ) from None
        found = Quantisation(method, None)
    skipped = Modules(name for key in _SKIP_LISTS for name in section.items(key, str))
    return replace(found, rules=((skipped, None), *found.rules), stored=checkpoint.modules)


class _UnknownFormat(Exception):
    """Its text follows the method's name."""


def _bitsandbytes(section: Config) -> Quantisation:
    four = "int4-double" if section.flag("bnb_4bit_use_double_quant") else "int4"
    return Quantisation(
        "bitsandbytes", Scheme(four if section.flag("load_in_4bit") else "int8"), (), ("linear", "tower")
    )


def _mxfp4(section: Config) -> Quantisation:
    return Quantisation("mxfp4", Scheme("mxfp4"), kinds=("experts",))


def _fp8(section: Config) -> Quantisation:
    tile = section.items("weight_block_size", int)
    return Quantisation(section.text("quant_method").lower(), _in_fp8(tile))


def _gptq(section: Config) -> Quantisation:
    """`dynamic` maps regular expressions to other settings, or after `-:` to none (vllm's gptq_utils.py). AWQ alike."""

    def scheme(settings: Config) -> Scheme:
        settings = settings.defaulting(bits=section.get("bits") or section.get("w_bit"))
        return _integers(settings.get("bits"), _group(settings.defaulting(group_size=section.get("group_size"))))

    dynamic = section.section("dynamic")
    rules = [
        (Modules([f"re:{key[2:] if key[:2] in ('-:', '+:') else key}"]), None if key[:2] == "-:" else scheme(each))
        for key, each in ((key, dynamic.section(key)) for key in dynamic.values)
    ]
    method, kinds = section.text("quant_method").lower(), list[Kind](["linear", "experts"])
    if listed := section.items("modules_in_block_to_quantize", list):
        rules.append((Modules(str(name) for names in listed for name in names), scheme(section)))
        kinds = []
    return Quantisation(method, scheme(section), rules, [*kinds, "head"] if section.flag("lm_head") else kinds)


def _compressed_tensors(section: Config) -> Quantisation:
    """Each group has its targets: modules by name, which come first, or all of the class Linear."""
    groups, rules, usual = section.section("config_groups"), [], None
    if not groups.values:
        raise _UnknownFormat(" without config_groups")
    for group in map(groups.section, groups.values):
        targets = group.items("targets", str) or ["Linear"]
        scheme = _compressed(group.section("weights")) if group.get("weights") else None
        rules.append((Modules(targets), scheme))
        usual = scheme if "Linear" in targets else usual
    fp8_cache = section.section("kv_cache_scheme").get("type") == "float"
    return Quantisation("compressed-tensors", usual, rules, ("linear", "experts", "tower"), fp8_cache)


def _compressed(weights: Config) -> Scheme:
    bits, group = weights.get("num_bits"), _group(weights)
    if weights.get("type") != "float":
        return Scheme("int8") if bits == 8 and not group else _integers(bits, group)
    if bits not in (4, 8):
        raise _UnknownFormat(f" in floats of {bits} bits")
    if bits == 4:
        return Scheme("mxfp4" if group == 32 else "nvfp4", (1, group))
    return Scheme("mxfp8", (1, group)) if group == 32 else _in_fp8(weights.items("block_structure", int))


def _modelopt(section: Config) -> Quantisation:
    """With MIXED_PRECISION, `quantized_layers` gives each module's algorithm."""
    by_algorithm: dict[str, list[str]] = {}
    layers = section.section("quantized_layers")
    for name in layers.values:
        by_algorithm.setdefault(layers.section(name).text("quant_algo"), []).append(name)
    rules = [(Modules(names), _by_algorithm(algorithm)) for algorithm, names in by_algorithm.items()]
    algorithm = section.text("quant_algo")
    usual = None if algorithm == "MIXED_PRECISION" and rules else _by_algorithm(algorithm)
    fp8_cache = section.get("kv_cache_quant_algo") == "FP8" or bool(section.get("kv_cache_scheme"))
    return Quantisation("modelopt", usual, rules, fp8_cache=fp8_cache)


def _by_algorithm(name: str) -> Scheme:
    if (known := _ALGORITHMS.get(name.upper())) is None:
        raise _UnknownFormat(f" as {name}")
    return known


def _in_fp8(tile: Sequence[int]) -> Scheme:
    return Scheme("fp8", (tile[0], tile[1])) if len(tile) == 2 and min(tile) > 0 else Scheme("fp8")


def _integers(bits: object, group: int) -> Scheme:
    if bits not in _INTEGER_BITS:
        raise _UnknownFormat(f" in {bits} bits")
    return Scheme(f"gptq-int{bits:.0f}", (1, group))


def _group(section: Config) -> int:
    return max(section.size("group_size", least=-1), 0) if section.get("group_size") else 0


def _bits_of(scheme: Scheme) -> int:
    """Every format's name says."""
    return int(next(filter(str.isdigit, scheme.format)))


_ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), Scheme("fp8")),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"), Scheme("nvfp4", (1, 16))),
    "FP8_PB_WO": Scheme("fp8", (128, 128)),
    "MXFP8": Scheme("mxfp8", (1, 32)),
}
_METHODS: Mapping[str, Callable[[Config], Quantisation]] = {
    "bitsandbytes": _bitsandbytes,
    "mxfp4": _mxfp4,
    **dict.fromkeys(("fp8", "fbgemm_fp8"), _fp8),
    **dict.fromkeys(("gptq", "awq"), _gptq),
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
