"""Recover the layers that the framework ran from what the exporter wrote, one pass per file."""
