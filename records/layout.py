"""An alias of `Slot`, at the path that the first release's pickles of `Rows` name."""

from shardmill.records.example.layout import Slot

__all__ = ["Slot"]
