"""Language models from their config.json: the network that transformers would build and run."""
