"""A model that `calc.capture` recorded, and its file. Nothing here needs torch."""
