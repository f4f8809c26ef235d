"""A config.json's values, each checked as it is read."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from calc.core.errors import Error

LARGEST_FILE = 16 << 20
# Several times the largest that is published.
MOST_LAYERS, MOST_HEADS, MOST_EXPERTS = 1024, 4096, 16384
MOST_WIDTH, MOST_VOCABULARY, MOST_POSITIONS = 2**20, 2**24, 2**28

_PLURALS = {str: "names", int: "whole numbers", list: "lists"}
_OTHER_FILES = (
    (("peft_type", "lora_alpha"), "an adapter's config", "Give its folder, or its base model with lora set to its r."),
    (("tokenizer_class", "added_tokens_decoder", "added_tokens"), "a tokenizer's file", ""),
    (("weight_map",), "an index of weights", ""),
    (("image_processor_type", "processor_class", "feature_extractor_type"), "a preprocessor's config", ""),
    (("do_sample", "_from_model_config", "max_new_tokens"), "a generation config", ""),
    (("_diffusers_version",), "a diffusers config", "Capture the module with calc.capture, or export it to ONNX."),
)


@dataclass(frozen=True)
class Config:
    subject: str  # what an error calls it
    values: Mapping[str, Any]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # transformers' own, for keys that are left out

    @classmethod
    def read(cls, path: Path, subject: str) -> "Config":
        """Any JSON object."""
        with path.open("rb") as file:
            values = _decoded(file.read(LARGEST_FILE), subject)
        return cls(subject, values if isinstance(values, dict) else {})

    @classmethod
    def parse(cls, content: bytes, subject: str) -> "Config":
        """A model's config, and no other file."""
        values = _decoded(content, subject)
        if isinstance(values, dict) and "model_type" in values:
            return cls(subject, values)
        for keys, kind, remedy in _OTHER_FILES:
            if isinstance(values, dict) and values.keys() & keys:
                raise Error(f"{subject} is {kind}, not a model's. {remedy or 'Give the config.json beside it.'}")
        raise Error(f"{subject} has no model_type, so it is not a model's config. Give the model's config.json.")

    def defaulting(self, **defaults: Any) -> "Config":
        """Defaults that it has already stay, so a family can state its own before it reads on as a Llama."""
        return replace(self, defaults={**defaults, **self.defaults})

    def get(self, key: str) -> Any:
        return self.values.get(key, self.defaults.get(key))

    def size(self, key: str, most: int = MOST_WIDTH, *, least: int = 1) -> int:
        value = self.get(key)
        if value is None:
            raise Error(f"{self.subject} has no {key}. Add it, or download the model's config.json again.")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int:
            raise self.wrong(key, "a whole number")
        if not least <= value <= most:
            raise self.wrong(key, f"from {least} to {most:,}")
        return value

    def optional_size(self, key: str, most: int = MOST_WIDTH) -> int:
        """0 where it is null or left out."""
        return 0 if self.get(key) is None else self.size(key, most, least=0)

    def number(self, key: str, most: float, otherwise: float = 0.0) -> float:
        value = self.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 <= value <= most):
            raise self.wrong(key, f"a number from 0 to {most:,}")
        return otherwise if value is None else float(value)

    def flag(self, key: str) -> bool:
        if self.get(key) not in (True, False, None):
            raise self.wrong(key, "true or false")
        return bool(self.get(key))

    def text(self, key: str, choices: Collection[str] = ()) -> str:
        value = self.get(key)
        if value is not None and (not isinstance(value, str) or (choices and value not in choices)):
            raise self.wrong(key, f"one of {', '.join(choices)}" if choices else "a name in quotes")
        return value or ""

    def items(self, key: str, kind: type) -> list[Any]:
        value = self.get(key)
        if value is not None and not (isinstance(value, list) and all(isinstance(each, kind) for each in value)):
            raise self.wrong(key, f"a list of {_PLURALS[kind]}")
        return value or []

    def section(self, key: str) -> "Config":
        """Empty where it is null or left out."""
        if not isinstance(self.get(key), dict | None):
            raise self.wrong(key, "an object in braces")
        return Config(f"{self.subject}'s {key}", self.get(key) or {})

    def dtype_name(self) -> Any:
        return self.get("dtype") or self.get("torch_dtype")

    def quantisation_section(self) -> "Config":
        owner = self if self.get("quantization_config") else self.section("text_config")
        return owner.section("quantization_config")

    def wrong(self, key: str, expected: str) -> Error:
        return Error(f"In {self.subject}, {key} must be {expected}, not {json.dumps(self.get(key)):.40}. Correct it.")


def _decoded(content: bytes, subject: str) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise Error(f"{subject} is not valid JSON at {place}. Mend it there, or download it again.") from None
    except (ValueError, RecursionError):
        raise Error(f"{subject} is not valid JSON. Download it again.") from None
