"""Models under a recipe for XLA, with their weights packed: making them, and running them."""
