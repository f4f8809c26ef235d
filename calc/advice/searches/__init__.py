"""Searches over estimates: the largest size that fits, every card, and sweeps of one setting."""
