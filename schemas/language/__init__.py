"""The language of `filter` and `compute`."""
