"""Statements that several changes rewrite, such as the forward pass.

Each is written from the changed scenario, so it does all that the job then does, whichever changes led there.
"""

import json
from collections.abc import Sequence
from textwrap import indent

from calc.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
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
_TRAINER_OPTIMIZERS = {
    **{name: name for name in ("sgd", "rmsprop", "adagrad", "adafactor")},
    **dict.fromkeys(("adam", "adamw"), "adamw_torch"),
    "sgd-momentum": "sgd",
    "adam-8bit": "adamw_bnb_8bit",
}


def training_pass(job: Scenario) -> str:
    if job.accumulate == 1:
        return under_autocast(job, "loss = criterion(model(inputs), targets)")
    forward = under_autocast(job, f"loss = criterion(model(x), y) / {job.accumulate}")
    return block(
        f"for x, y in zip(inputs.split({job.batch}), targets.split({job.batch}))", f"{forward}\nloss.backward()"
    )


def inference_pass(job: Scenario, inputs: str = "inputs") -> str:
    arguments = ", use_cache=False" * (job.kv_cache is False) + ", logits_to_keep=1" * job.last_logits
    forward = under_autocast(job, f"output = model({inputs}{arguments})")
    return forward if job.forget_no_grad else block("with torch.no_grad()", forward)


def new_optimizer(job: Scenario) -> str:
    optimizer, arguments = _OPTIMIZERS[job.optimizer_used]
    lines = ["from bitsandbytes.optim import AdamW8bit"] * (job.optimizer == "adam-8bit")
    if job.strategy == "zero1":
        lines.append("from torch.distributed.optim import ZeroRedundancyOptimizer")
        optimizer, arguments = "ZeroRedundancyOptimizer", f", {optimizer}{arguments}"
    return "\n".join([*lines, f"optimizer = {optimizer}(model.parameters(){arguments})"])


def from_pretrained(
    job: Scenario, auto_class: str = "AutoModel", stored: DType | None = None, options: Sequence[str] = ()
) -> str:
    """It quantises with bitsandbytes, since that layout is the one that is simulated.

    `stored` is the checkpoint's type, where it is known, and `options` are further arguments.
    """
    half = BFLOAT16 if (job.float_type or stored) == BFLOAT16 else FLOAT16
    widens = job.quantize and job.training and job.loop != "sft" and (job.autocast or job.precision == "fp32")
    dtype = half if widens else FLOAT32 if job.autocast else job.float_type
    lines, arguments = [f"from transformers import {auto_class}"], ["name", *options]
    if job.quantize:
        lines = [f"{lines[0]}, BitsAndBytesConfig", f"config = BitsAndBytesConfig({_bits(job, half)})"]
        arguments.append("quantization_config=config")
    if job.strategy == "split":
        arguments.append('device_map="balanced"')
    elif stored and job.gpu != HOST and job.strategy in (None, "data-parallel"):
        arguments.append("device_map=0")
    if dtype:
        arguments.append(f"dtype=torch.{dtype}")
    lines.append(f"model = {auto_class}.from_pretrained({', '.join(arguments)})")
    if widens:
        lines.append("from peft import prepare_model_for_kbit_training")
        lines.append(f"model = prepare_model_for_kbit_training(model, use_gradient_checkpointing={job.checkpoints})")
    return "\n".join([*lines, adapters(job)] if job.lora else lines)


def fully_shard(job: Scenario) -> str:
    kept = ", reshard_after_forward=False" * (job.strategy == "zero2")
    return f"from torch.distributed.fsdp import fully_shard\nfor part in (*blocks, model):\n    fully_shard(part{kept})"


def adapters(job: Scenario) -> str:
    names = [name.strip() for name in (job.lora_targets or ALL_LINEAR).split(",") if name.strip()]
    targets = json.dumps(ALL_LINEAR if names == [ALL_LINEAR] else names)
    dropout = f", lora_dropout={job.lora_dropout}" * bool(job.lora_dropout)
    return (
        "from peft import LoraConfig, get_peft_model\n"
        f"model = get_peft_model(model, LoraConfig(r={job.lora}, target_modules={targets}{dropout}))"
    )


def training_arguments(job: Scenario) -> str:
    half, sft = (job.precision or "").removeprefix("amp-"), job.loop == "sft"
    arguments = {
        "per_device_train_batch_size": job.batch or 1,
        "gradient_accumulation_steps": job.accumulate > 1 and job.accumulate,
        "eval_strategy": job.validation_batch and "epoch",
        "per_device_eval_batch_size": job.validation_batch,
        "max_length": sft and job.sequence,
        half: half in ("bf16", "fp16"),
        "gradient_checkpointing": job.checkpoints,
        "optim": _TRAINER_OPTIMIZERS.get(job.optimizer_used),
        "optim_args": job.optimizer == "sgd-momentum" and "momentum=0.9",
        "fsdp": job.strategy == "fsdp",
    }
    against_trl = {"bf16": half == "fp32", "gradient_checkpointing": not job.checkpoints}
    given = {name: value for name, value in arguments.items() if value}
    given |= {name: False for name, is_off in against_trl.items() if sft and is_off}
    library, kind = ("trl", "SFTConfig") if sft else ("transformers", "TrainingArguments")
    listed = "".join(f"    {name}={value!r},\n" for name, value in given.items())
    return f"from {library} import {kind}\narguments = {kind}(\n{listed})"


def _bits(job: Scenario, half: DType) -> str:
    if job.quantize == "int8":
        return "load_in_8bit=True"
    double = ', bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True' * (job.quantize == "int4-double")
    return f"load_in_4bit=True{double}, bnb_4bit_compute_dtype=torch.{half}"  # unless told, they compute in fp32


def under_autocast(job: Scenario, code: str) -> str:
    if not (job.autocast and job.float_type):
        return code
    return block(f'with torch.autocast("{HOST if job.gpu == HOST else "cuda"}", torch.{job.float_type.name})', code)


def block(header: str, body: str, remark: str = "") -> str:
    return f"{header}:{remark and f'  # {remark}'}\n{indent(body, '    ')}"
