"""A recording's calls, played through the tiny PyTorch so that each card's kernels add what they take."""
