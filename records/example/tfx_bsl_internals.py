"""Uses of tfx-bsl outside `tfx_bsl.public`, each held by a test in test_tfx_bsl_internals.py."""

from typing import Any

from shardmill.schemas.extras import require_tfx


def sequence_example_decoder(lists_column: str) -> Any:
    """A decoder whose `DecodeBatch` turns serialized records into an Arrow record batch.

    It needs no schema. Feature lists become the members of a struct column named `lists_column`.
    """
    require_tfx("tfx_bsl", "Decoding these records")
    from tfx_bsl.coders.sequence_example_coder import SequenceExamplesToRecordBatchDecoder

    return SequenceExamplesToRecordBatchDecoder(lists_column)
