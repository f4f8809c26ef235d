"""Descriptions of calls to a card, with the workspace and the time that each takes."""
