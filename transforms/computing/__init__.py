"""Expressions as the operations of a plan, which give what `filter` gives on Arrow."""
