"""Add the card to a trace: the allocator, the correction, the time and the verdict. It knows no runtime."""
