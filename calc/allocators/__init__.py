"""Replay a trace's requests through a framework's allocator. Knows nothing of models."""
