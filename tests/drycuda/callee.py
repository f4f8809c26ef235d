"""The far side of `drycuda.call`: read a call from a file, make it, and write its result to the same file."""

import importlib
import os
import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    exchange = Path(sys.argv[1])
    module, name, arguments = pickle.loads(exchange.read_bytes())
    exchange.write_bytes(pickle.dumps(getattr(importlib.import_module(module), name)(*arguments)))
    os._exit(0)  # PyTorch aborts if its autograd thread is still freeing tensors while Python shuts down
