"""Integer-only models: the op graph, and how a model is lifted to it, trained and converted."""
