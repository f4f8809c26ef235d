"""Answers from what the user has seen: an error message, PyTorch's two peaks, or readings from nvidia-smi.

A log takes one way through: `pasted` cleans it, `readers` find each failure in it, `selection` picks the one that
counts, `programs` says what ran, `fixes` what to do, and `accounting` compares it with a model.
"""
