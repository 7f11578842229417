"""Transform graphs: batches inside them, running a stored one, and serving it before a model."""
