"""Record the flags of `vllm serve` from releases' sources, which are read and never run.

pip download --no-deps vllm==0.36.0 && pip download --no-deps vllm==0.19.0
python -m tests.tools.vllm_flags vllm-0.36.0-*.whl vllm-0.19.0-*.whl > tests/language_models/vllm_flags.json
"""

import ast
import json
import re
import sys
from pathlib import Path
from zipfile import ZipFile

_CHOICES = {  # the file, and the Literal in it
    "--quantization": ("model_executor/layers/quantization/__init__.py", "QuantizationMethods"),
    "--dtype": ("config/model.py", "ModelDType"),
    "--kv-cache-dtype": ("config/cache.py", "CacheDType"),
}


def flags_of(wheel):
    def source(path):
        return ZipFile(wheel).read(f"vllm/{path}").decode()

    def literal(path, name):
        assignments = (each for each in ast.parse(source(path)).body if isinstance(each, ast.Assign))
        found = next(each for each in assignments if ast.unparse(each.targets[0]) == name)
        return [each.value for each in ast.walk(found) if isinstance(each, ast.Constant)]

    choices = {flag: literal(*place) for flag, place in _CHOICES.items()}
    if "no longer supports online" in source("model_executor/layers/quantization/fp8.py"):
        choices["--quantization"].remove("fp8")  # it is then only a checkpoint's own method
    flags = re.findall(r'add_argument\(\s*"(--[\w-]+)"', source("engine/arg_utils.py"))
    return {"wheel": Path(wheel).name, "flags": sorted({*flags}), "choices": choices}


if __name__ == "__main__":
    print(json.dumps({re.search(r"vllm-(\d+\.\d+)", each)[1]: flags_of(each) for each in sys.argv[1:]}))
