"""Layers and a scenario become allocation events: a package for each framework."""
