"""A checkpoint's own quantization_config."""

from calc.core.errors import Error
from calc.sources.transformers.config import Config
from calc.sources.transformers.decoder import Quantisation

_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignore", "ignored_layers")
_METHODS = "bitsandbytes, fp8 and mxfp4, and gptq, awq and compressed-tensors in 4 or 8 bits"


def quantisation_of(config: Config) -> Quantisation | None:
    section = config.section("quantization_config")
    if not section.values:
        return None
    skipped = tuple(_as_glob(name) for key in _SKIP_LISTS for name in section.items(key, str))
    return _by_method(section)._replace(skipped=skipped)


def _by_method(section: Config) -> Quantisation:
    method = section.text("quant_method").lower()
    if section.flag("load_in_4bit") or section.flag("load_in_8bit"):
        four = "int4-double" if section.flag("bnb_4bit_use_double_quant") else "int4"
        return Quantisation(four if section.flag("load_in_4bit") else "int8", experts=False, tower=True)
    if method == "mxfp4":
        return Quantisation("mxfp4", linears=False)
    if method in ("fp8", "fbgemm_fp8"):
        return Quantisation("fp8")
    weights = section
    if method == "compressed-tensors":
        groups = section.section("config_groups")
        weights = groups.section(next(iter(groups.values), "")).section("weights")
    bits = weights.get("bits") or weights.get("num_bits")
    if method not in ("gptq", "awq", "compressed-tensors") or bits not in (4, 8):
        named = f"{method or 'an unnamed method'}{f' in {bits} bits' if bits else ''}"
        raise Error(f"The checkpoint is quantised with {named:.60}. Known are {_METHODS}. Give the unquantised model.")
    block = max(weights.size("group_size", least=-1), 0) if weights.get("group_size") else 0
    return Quantisation("gptq-int4" if bits == 4 else "fp8" if weights.get("type") == "float" else "int8", block)


def _as_glob(name: str) -> str:
    """compressed-tensors writes regular expressions, though only ever with `.*`."""
    return name.removeprefix("re:").replace(".*", "*").replace("\\", "").strip("^$") if name.startswith("re:") else name
