"""A vLLM server on one of its GPUs. The rules follow the source of vLLM 0.19."""
