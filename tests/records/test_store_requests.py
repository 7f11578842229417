"""What is asked of a store, and what happens when its answers are slow, short or lacking."""

import datetime
import io
import secrets

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardmill
from shardmill.records.files import buckets, gcs, storage
from shardmill.records.files.payloads import Spilled, read_payload
from shardmill.records.versions import verify as verifying
from shardmill.schemas.errors import DamagedError
from tests.building import column, rows_of, stored_of

pytestmark = pytest.mark.stores


@pytest.mark.parametrize("how", [503, "stalled"])
def test_a_part_that_fails_is_sent_again_alone(url, relay, monkeypatch, how):
    if how == "stalled":
        monkeypatch.setattr(gcs, "RETRY_SECONDS", 60)
        monkeypatch.setattr(gcs, "PART_SECONDS", 2)
    content = secrets.token_bytes(3 * buckets.PART_BYTES + 5)
    storage.write(f"{url}/first", content)  # A new server may itself fail its first parts.
    relay.log.clear()
    relay.fail(r"^PUT .*(partNumber=2|upload_id)", how, 1)
    storage.write(f"{url}/large", content)
    sent = [size for _, size, _ in relay.log]

    assert relay.spoiled == 1 and storage.read(f"{url}/large") == content
    assert max(sent) < 1.01 * buckets.PART_BYTES
    assert sum(sent) < len(content) + 1.01 * buckets.PART_BYTES


def test_a_short_answer_is_never_taken_for_the_whole(url, relay, tmp_path):
    text = b"x\n" + b"12345\n" * 200_000
    storage.write(f"{url}/a.csv", text)
    relay.fail(r"GET /(download/|test-)[^?]*a\.csv", "short", 1000)
    with pytest.raises(OSError, match="Only 50 of 100 bytes"):
        read_payload(Spilled(f"{url}/a.csv", 10, 100))
    with pytest.raises(shardmill.ShardmillError, match="a.csv"):
        shardmill.build(f"{url}/a.csv", tmp_path / "out")


@pytest.mark.parametrize(("group_rows", "int96"), [(2000, False), (100_000, True)])
def test_parquet_is_fetched_about_once(url, relay, tmp_path, monkeypatch, group_rows, int96):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1 << 20)
    numbers = np.random.default_rng(0).integers(0, 1 << 40, (8, 100_000))
    columns = {f"n{at}": own for at, own in enumerate(numbers)}
    table = pa.table(columns | {"at": pa.array(numbers[0], pa.timestamp("us"))})
    pq.write_table(table, file := io.BytesIO(), group_rows, use_deprecated_int96_timestamps=int96)
    storage.write(f"{url}/a.parquet", file.getvalue())
    relay.log.clear()
    built = shardmill.build(f"{url}/a.parquet", tmp_path)

    assert np.array_equal(built.to_numpy()["n7"], numbers[7])
    assert sum(size for _, _, size in relay.log) <= 1.2 * len(file.getvalue())


def test_many_shards_are_opened_with_few_requests(url, relay):
    shardmill.build({"output": {"shards": 60}}, f"{url}/out", data={"x": np.arange(600)})
    dataset = shardmill.open(f"{url}/out")
    relay.log.clear()
    rows = dataset.rows()
    assert len(relay.log) <= 2 and len(rows) == 600
    relay.fail(r"GET .*prefix=", 403, 1000)  # A reader that may not list.
    assert dataset.to_numpy()["x"].tolist() == list(range(600))
    relay.faults.clear()
    storage.remove(dataset.files()[41])
    with pytest.raises(DamagedError, match="00041"):
        dataset.rows()


def test_a_folder_is_removed_in_batches(url, relay):
    storage.for_each(lambda path: storage.write(path, b"."), (f"{url}/{n}" for n in range(150)))
    relay.log.clear()
    storage.remove_tree(url)
    assert len(relay.log) <= 3
    assert not storage.exists(url)


def test_an_outage_is_not_called_damage(url, relay):
    dataset = shardmill.save({"x": [1, 2]}, f"{url}/out")
    stored = stored_of(dataset)
    relay.fail(r"GET /(download/|test-)[^?]*tfrecord", 503, 100_000)
    for read in (lambda: rows_of(dataset), lambda: verifying.verify(stored)):
        with pytest.raises(shardmill.ShardmillError, match="an outage") as caught:
            read()
        assert not isinstance(caught.value, DamagedError)


def test_an_outage_rejects_no_row(url, relay, tmp_path):
    Image.new("RGB", (2, 2)).save(image := io.BytesIO(), "png")
    for name in ("a", "b"):
        storage.write(f"{url}/{name}.png", image.getvalue())
    (tmp_path / "a.csv").write_text(f"image\n{url}/a.png\n{url}/b.png\n")
    spec = {"source": str(tmp_path / "a.csv"), "features": {"image": {"file": "image"}}}
    relay.fail(r"b\.png", 503, 100_000)
    with pytest.raises(shardmill.ShardmillError, match="an outage"):
        shardmill.build(spec | {"rejects": {"max_rows": 1}}, tmp_path / "out")


def test_credentials_that_fail_to_refresh_once_are_asked_again(url, relay):
    from botocore.credentials import DeferredRefreshableCredentials
    from botocore.exceptions import CredentialRetrievalError
    from google.auth.credentials import Credentials
    from google.auth.exceptions import RefreshError

    tries = []

    def refresh(error):
        tries.append(error)
        if len(tries) == 1:
            raise error
        later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
        return {
            "access_key": "test",
            "secret_key": "test",
            "token": None,
            "expiry_time": str(later),
        }

    class Flaky(Credentials):
        def refresh(self, request):
            self.token = refresh(RefreshError("no token"))["access_key"]

    storage.write(f"{url}/a", b"content")
    client = storage.store_of(url)._client._made
    try:
        if url.startswith("gs"):
            client._http.credentials = Flaky()
        else:
            error = CredentialRetrievalError(provider="test", error_msg="no token")
            flaky = DeferredRefreshableCredentials(lambda: refresh(error), "test")
            client._request_signer._credentials = flaky
        assert storage.read(f"{url}/a") == b"content" and len(tries) == 2
    finally:
        storage._object_store.cache_clear()


def test_a_key_may_hold_two_slashes(url, tmp_path):
    if url.startswith("gs"):  # SeaweedFS merges the slashes itself.
        storage.write(f"{url}/in//a.csv", b"x\n1\n")
        storage.write(f"{url}/in/a.csv", b"x\n2\n")
        for source, rows in {"in": [1, 2], "in//a.csv": [1], "in//*.csv": [1]}.items():
            built = shardmill.build(f"{url}/{source}", tmp_path / "out")
            assert sorted(column(built, "x")) == rows
    storage.write(f"{url}/tidy/b.csv", b"x\n3\n")
    built = shardmill.build(f"{url}/tidy//b.csv", f"{url}//out")
    assert built.directory.startswith(f"{url}/out/") and column(built, "x") == [3]
