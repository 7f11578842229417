import gc
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Set before any cloud client is imported, so that none looks for a metadata server.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["AWS_REGION"] = "us-east-1"
# Until a test starts a server of its own, the cloud clients find a closed port on this machine.
for _name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"):
    os.environ[_name] = "http://127.0.0.1:9"
for _name in ("AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(_name, None)
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """Each full collection would go through all of TensorFlow's and Beam's objects again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session")
def data():
    """The folder of real public files, which lies beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        reason = f"the real data files are not in {folder}"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return folder


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts sources into pieces of 200 bytes, so that a small file is read as a large one is."""
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 200)
