"""Choose the inputs' shapes for a scenario, and undo the static sizes that an export baked in."""
