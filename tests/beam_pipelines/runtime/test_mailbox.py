import base64
import json
import os
import pickle

import pytest

from shardmill.beam_pipelines.runtime.mailbox import Inbox, Outbox
from shardmill.building.tasks.events import Began, Count, Delivered, Ended, Failed
from shardmill.records.files.sealing import Seal
from shardmill.records.files.sharing import Shared
from shardmill.schemas.errors import DamagedError, UsageError
from shardmill.sources.format import Note


class MakesFolder:
    """Shows that it has been unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_every_event_arrives_as_json(tmp_path):
    events = [
        Count("rows", 2), Began("Reading", "rows"), Note("é \udcff", True, "a"), Ended("rows", 2),
        Failed(UsageError, "no"), Delivered({1: b"state"}),
    ]  # fmt: skip
    outbox = Outbox(str(tmp_path / "mail"), str(tmp_path), seal := Seal())
    for event in events:
        outbox.send(event)
    assert len([json.loads(path.read_text()) for path in (tmp_path / "mail").iterdir()]) == 6
    assert list(Inbox(str(tmp_path / "mail"), seal).news()) == events


def test_a_file_that_no_worker_wrote_is_passed_over(tmp_path):
    (mail := tmp_path / "mail").mkdir()
    stray = MakesFolder(tmp_path / "ran")
    results = (base64.b64encode(dumps(stray)).decode() for dumps in (pickle.dumps, Seal().dumps))
    others = [*(["Delivered", own] for own in results), ["Note", {}], ["counts", 1], {}, 1]
    for name, content in enumerate(
        [pickle.dumps(stray), *(json.dumps(o).encode() for o in others)]
    ):
        (mail / str(name)).write_bytes(content)
    assert list(Inbox(str(mail), Seal()).news()) == []
    assert not (tmp_path / "ran").exists()


def test_a_shared_value_that_was_replaced_in_the_scratch_folder_is_not_unpickled(tmp_path):
    travelling = pickle.dumps(Shared("state", str(tmp_path)))
    assert pickle.loads(travelling).value == "state"
    (file,) = tmp_path.iterdir()
    file.write_bytes(pickle.dumps(MakesFolder(tmp_path / "ran")))
    with pytest.raises(DamagedError, match="changed while the build ran"):
        _ = pickle.loads(travelling).value
    assert not (tmp_path / "ran").exists()
