"""GGUF files, known by their headers. The `gguf` package is slow to import, so only `header.ggml_types` does."""
