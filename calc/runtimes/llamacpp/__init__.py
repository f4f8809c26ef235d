"""llama-server on CUDA, and Ollama, which starts one. The rules follow llama.cpp at commit f5e6915c2."""
