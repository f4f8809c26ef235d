"""Recognise the files that people give by mistake, from their first bytes. None is ever opened further."""

import re

HEAD_BYTES = 512

_EXPORT = "Export the model to ONNX, for example with torch.onnx.export, and give that file."
_FROM_CODE = (
    "Weights alone don't show what runs: dry-run your script with `vramplan run -- python train.py`, record the "
    "module with `vramplan capture`, or export it with torch.onnx.export."
)
_DOWNLOAD = "Download it again from the link to the raw file."
_KINDS = (
    (rb"(\xef\xbb\xbf)?version https://git-lfs", "a Git LFS pointer", "Run `git lfs pull` to fetch the real file."),
    (rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|body|\?xml)", "an HTML or XML page", _DOWNLOAD),
    (rb"PK\x03\x04.*(data\.pkl|constants\.pkl|/code/|/\.data/|/\.format_version)", "a PyTorch checkpoint", _FROM_CODE),
    (rb"\x80[\x02-\x05]", "a PyTorch checkpoint or another pickle", _FROM_CODE),
    (rb"PK\x03\x04.{26}(metadata|config)\.json", "a Keras archive", 'Export it with model.export(format="onnx").'),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", "Unpack it, and give the .onnx file inside."),
    (rb"\x1f\x8b|\xfd7zXZ|BZh|\x28\xb5\x2f\xfd|7z\xbc\xaf", "a compressed file", "Unpack it, and give the .onnx file."),
    (rb".{257}ustar", "a tar archive", "Unpack it, and give the .onnx file inside."),
    (rb'.{4}\x00{4}\{\s*["}]', "a safetensors file", f"Give its folder, if that has a config.json. {_FROM_CODE}"),
    (rb"\x89HDF", "an HDF5 file, as Keras saves", 'Load it in Keras and call model.export(format="onnx").'),
    (rb".{4}TFL3", "a TensorFlow Lite file", "Convert it with tf2onnx, and give the .onnx file."),
    (rb".{4}ORTM", "in ONNX Runtime's own format", "Give the .onnx file that it was made from."),
    (rb"\x93NUMPY", "a NumPy array", _EXPORT),
)
_EXTERNAL_DATA = re.compile(r"[._]data(_\d+)?$|\.(bin|weights?)$", re.IGNORECASE)


def by_content(name: str, head: bytes) -> str | None:
    """What to tell the user, where the first bytes show another kind of file."""
    for pattern, kind, remedy in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            return f"{name} is {kind}, not an ONNX model. {remedy}"
    return None


def by_name(name: str) -> str | None:
    """Code and raw weights have no signature, so only the name can tell."""
    if name.lower().endswith((".py", ".sh", ".ipynb")):
        remedy = "Dry-run it with `vramplan run -- python train.py`, or record a module with `vramplan capture`."
        return f"{name} is code, not a model's file. {remedy}"
    if _EXTERNAL_DATA.search(name):
        return f"{name} looks like a model's external weights. Give the .onnx file instead: the weights aren't needed."
    return None
