"""From a config, and what lies beside it, to a model."""

from calc.core.errors import Error
from calc.network.model import Model
from calc.scenario import ALL_LINEAR, Scenario
from calc.sources.transformers.captured import CapturedOnDemand
from calc.sources.transformers.checkpoint import Checkpoint, Files
from calc.sources.transformers.config import Config
from calc.sources.transformers.families import FAMILIES
from calc.sources.transformers.model import LanguageModel

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


def model_of(name: str, config: Config, beside: Files | None = None) -> Model:
    checkpoint = Checkpoint.of(config, beside) if beside else Checkpoint(config)
    return (LanguageModel if config.text("model_type") in FAMILIES else CapturedOnDemand)(name, checkpoint)


def base_of(adapter: Config) -> str:
    """The name of the model that a PEFT adapter was made for."""
    if (kind := adapter.text("peft_type")) != "LORA":
        raise Error(f"{adapter.subject} is of type {kind!r:.40}, and only LoRA is simulated. Give its base model.")
    if not (base := adapter.text("base_model_name_or_path")):
        raise Error(f"{adapter.subject} names no base model. Give that model, and set lora to the adapter's r.")
    return base


def lora_settings(adapter: Config) -> dict[str, object]:
    """A regular expression for the targets is taken as all Linear layers."""
    if saved := adapter.get("modules_to_save") and adapter.items("modules_to_save", str):
        cause = f"{adapter.subject} also trains whole modules ({', '.join(saved):.80}), which is not simulated"
        raise Error(f"{cause}. Give its training script to vramplan run, or for inference give its base model.")
    listed = isinstance(adapter.get("target_modules"), list)
    job = Scenario(
        mode="train",
        lora=adapter.defaulting(r=8).size("r"),
        lora_targets=",".join(sorted(adapter.items("target_modules", str))) if listed else ALL_LINEAR,
        lora_dropout=adapter.number("lora_dropout", 1),
    )
    return {name: value for name, value in job.settings().items() if name != "mode"}
