"""A build's decisions and its work on rows, as plain functions that need no Beam."""
