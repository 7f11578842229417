"""An alias of `Decoder`, at the path that the first release's pickles of `Rows` name."""

from shardmill.records.example.decode import Decoder

__all__ = ["Decoder"]
