"""Parse an ONNX file without its weights, check it, and build the `Program` that shapes are propagated through."""
