"""Installs Shardmill with only the libraries that reading a dataset as NumPy needs."""

import re
import runpy
from pathlib import Path

from setuptools import setup

_NEEDED = {
    "click", "cloudpickle", "crc32c", "deflate", "google-cloud-storage", "ml-dtypes", "numpy",
    "pillow", "protobuf", "pyarrow", "pydantic", "pyfarmhash", "pyyaml", "rich", "tenacity",
    "urllib3",
}  # fmt: skip

whole = runpy.run_path(str(Path(__file__).resolve().parents[2] / "setup.py"))["ARGUMENTS"]
setup(
    **whole
    | {
        "version": f"{whole['version']}+reader",
        "package_dir": {name: f"../../{folder}" for name, folder in whole["package_dir"].items()},
        "install_requires": [
            line for line in whole["install_requires"] if re.split(r"[^\w-]", line)[0] in _NEEDED
        ],
    }
)
