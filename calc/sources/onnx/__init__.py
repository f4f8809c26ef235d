"""An ONNX file: `reading` it, its `shapes`, `resizing` baked sizes, and `recovery` of its layers."""
