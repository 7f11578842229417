"""What a build decides and stores for a dataset that has a `partition`."""
