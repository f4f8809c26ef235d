"""The Python around the model: what runs in each step. A loop calls a strategy for all that depends on the GPUs."""
