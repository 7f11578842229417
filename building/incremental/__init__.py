"""What a new build takes from an earlier one, and the files that it keeps for a later one."""
