"""`shardmill delete`: removes rows from a stored dataset."""
