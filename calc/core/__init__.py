"""The vocabulary that every other package shares: errors, notes, units, types and text."""
