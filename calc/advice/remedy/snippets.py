"""Statements that several changes rewrite, such as the forward pass.

Each is written from the changed scenario, so it does all that the job then does, whichever changes led there.
"""

from textwrap import indent

from calc.devices import HOST
from calc.scenario import Scenario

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


def training_pass(job: Scenario) -> str:
    if job.accumulate == 1:
        return _under_autocast(job, "loss = criterion(model(inputs), targets)")
    forward = _under_autocast(job, f"loss = criterion(model(x), y) / {job.accumulate}")
    return _block(
        f"for x, y in zip(inputs.split({job.batch}), targets.split({job.batch}))", f"{forward}\nloss.backward()"
    )


def inference_pass(job: Scenario) -> str:
    forward = _under_autocast(job, f"output = model(inputs{', use_cache=False' * (job.kv_cache is False)})")
    return forward if job.forget_no_grad else _block("with torch.no_grad()", forward)


def new_optimizer(job: Scenario) -> str:
    optimizer, arguments = _OPTIMIZERS[job.optimizer_used]
    lines = ["from bitsandbytes.optim import AdamW8bit"] * (job.optimizer == "adam-8bit")
    if job.strategy == "zero1":
        lines.append("from torch.distributed.optim import ZeroRedundancyOptimizer")
        optimizer, arguments = "ZeroRedundancyOptimizer", f", {optimizer}{arguments}"
    return "\n".join([*lines, f"optimizer = {optimizer}(model.parameters(){arguments})"])


def from_pretrained(job: Scenario) -> str:
    """It quantises with bitsandbytes, since that layout is the one that is simulated."""
    dtype = job.float_type.name if job.float_type else None
    lines, arguments = ["from transformers import AutoModel"], ["name"]
    if job.quantize:
        half = "bfloat16" if dtype == "bfloat16" else "float16"  # unless told, 4-bit layers compute in fp32
        bits = {"int8": "load_in_8bit=True", "int4": f"load_in_4bit=True, bnb_4bit_compute_dtype=torch.{half}"}
        lines = [f"{lines[0]}, BitsAndBytesConfig", f"config = BitsAndBytesConfig({bits[job.quantize]})"]
        arguments.append("quantization_config=config")
    if job.strategy == "split":
        arguments.append('device_map="balanced"')
    if dtype and not job.autocast:
        arguments.append(f"dtype=torch.{dtype}")
    return "\n".join([*lines, f"model = AutoModel.from_pretrained({', '.join(arguments)})"])


def _under_autocast(job: Scenario, code: str) -> str:
    if not (job.autocast and job.float_type):
        return code
    return _block(f'with torch.autocast("{HOST if job.gpu == HOST else "cuda"}", torch.{job.float_type.name})', code)


def _block(header: str, body: str) -> str:
    return f"{header}:\n{indent(body, '    ')}"
