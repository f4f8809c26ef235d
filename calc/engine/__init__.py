"""Add the card to a runtime's trace: the allocator, the correction, the time and the verdict."""
