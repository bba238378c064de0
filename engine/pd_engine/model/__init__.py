"""Model families, their checkpoints and their shards."""
