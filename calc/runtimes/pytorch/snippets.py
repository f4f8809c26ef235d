"""Statements that several changes rewrite, such as the forward pass.

Each is written from the changed scenario, so it does all that the job then does, whichever changes led there.
"""

import json
from textwrap import indent

from calc.core.dtypes import BFLOAT16
from calc.devices import HOST
from calc.scenario import ALL_LINEAR, Scenario

_OPTIMIZERS = {  # the class, and the arguments after the parameters
    "sgd": ("torch.optim.SGD", ""),
    "sgd-momentum": ("torch.optim.SGD", ", momentum=0.9"),
    "adam": ("torch.optim.Adam", ""),
    "adamw": ("torch.optim.AdamW", ""),
    "adamw-fused": ("torch.optim.AdamW", ", fused=True"),
    "rmsprop": ("torch.optim.RMSprop", ""),
    "adagrad": ("torch.optim.Adagrad", ""),
    "adam-8bit": ("AdamW8bit", ""),
    "adafactor": ("torch.optim.Adafactor", ""),
}
_TRAINER_OPTIMIZERS = {"adamw": "adamw_torch", "adam-8bit": "adamw_bnb_8bit", "adafactor": "adafactor"}


def training_pass(job: Scenario) -> str:
    if job.accumulate == 1:
        return _under_autocast(job, "loss = criterion(model(inputs), targets)")
    forward = _under_autocast(job, f"loss = criterion(model(x), y) / {job.accumulate}")
    return _block(
        f"for x, y in zip(inputs.split({job.batch}), targets.split({job.batch}))", f"{forward}\nloss.backward()"
    )


def inference_pass(job: Scenario) -> str:
    arguments = ", use_cache=False" * (job.kv_cache is False) + ", logits_to_keep=1" * job.last_logits
    forward = _under_autocast(job, f"output = model(inputs{arguments})")
    return forward if job.forget_no_grad else _block("with torch.no_grad()", forward)


def new_optimizer(job: Scenario) -> str:
    optimizer, arguments = _OPTIMIZERS[job.optimizer_used]
    lines = ["from bitsandbytes.optim import AdamW8bit"] * (job.optimizer == "adam-8bit")
    if job.strategy == "zero1":
        lines.append("from torch.distributed.optim import ZeroRedundancyOptimizer")
        optimizer, arguments = "ZeroRedundancyOptimizer", f", {optimizer}{arguments}"
    return "\n".join([*lines, f"optimizer = {optimizer}(model.parameters(){arguments})"])


def from_pretrained(job: Scenario, auto_class: str = "AutoModel") -> str:
    """It quantises with bitsandbytes, since that layout is the one that is simulated."""
    dtype = job.float_type.name if job.float_type else None
    lines, arguments = [f"from transformers import {auto_class}"], ["name"]
    if job.quantize:
        lines = [f"{lines[0]}, BitsAndBytesConfig", f"config = BitsAndBytesConfig({_bits(job)})"]
        arguments.append("quantization_config=config")
    if job.strategy == "split":
        arguments.append('device_map="balanced"')
    if dtype and not job.autocast:
        arguments.append(f"dtype=torch.{dtype}")
    lines.append(f"model = {auto_class}.from_pretrained({', '.join(arguments)})")
    if job.quantize and (job.autocast or job.precision == "fp32") and job.training:
        lines += "from peft import prepare_model_for_kbit_training", "model = prepare_model_for_kbit_training(model)"
    return "\n".join([*lines, adapters(job)] if job.lora else lines)


def causal_lm(job: Scenario) -> str:
    return from_pretrained(job, "AutoModelForCausalLM")


def adapters(job: Scenario) -> str:
    names = [name.strip() for name in (job.lora_targets or ALL_LINEAR).split(",") if name.strip()]
    targets = json.dumps(ALL_LINEAR if names == [ALL_LINEAR] else names)
    return (
        "from peft import LoraConfig, get_peft_model\n"
        f"model = get_peft_model(model, LoraConfig(r={job.lora}, target_modules={targets}))"
    )


def training_arguments(job: Scenario) -> str:
    half = (job.precision or "").removeprefix("amp-")
    arguments = {
        "per_device_train_batch_size": job.batch or 1,
        "gradient_accumulation_steps": job.accumulate > 1 and job.accumulate,
        "per_device_eval_batch_size": job.validation_batch,
        half: half in ("bf16", "fp16"),
        "gradient_checkpointing": bool(job.checkpointing),
        "optim": _TRAINER_OPTIMIZERS.get(job.optimizer_used),
        "fsdp": job.strategy == "fsdp",
    }
    listed = "".join(f"    {name}={value!r},\n" for name, value in arguments.items() if value)
    return f"from transformers import TrainingArguments\narguments = TrainingArguments(\n{listed})"


def _bits(job: Scenario) -> str:
    if job.quantize == "int8":
        return "load_in_8bit=True"
    half = "bfloat16" if job.float_type == BFLOAT16 or (job.lora and not job.float_type) else "float16"
    double = ', bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True' * (job.quantize == "int4-double")
    return f"load_in_4bit=True{double}, bnb_4bit_compute_dtype=torch.{half}"  # unless told, they compute in fp32


def _under_autocast(job: Scenario, code: str) -> str:
    if not (job.autocast and job.float_type):
        return code
    return _block(f'with torch.autocast("{HOST if job.gpu == HOST else "cuda"}", torch.{job.float_type.name})', code)


def _block(header: str, body: str) -> str:
    return f"{header}:\n{indent(body, '    ')}"
