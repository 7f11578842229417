"""Installs Shardmill with only the libraries that reading a dataset as NumPy needs.

The extra `build` adds those that a build needs, but for TensorFlow and what depends on it.
"""

import re
import runpy
from pathlib import Path

from setuptools import setup

_NEEDED = {
    "click", "cloudpickle", "crc32c", "deflate", "google-cloud-storage", "ml-dtypes", "numpy",
    "pillow", "protobuf", "pyarrow", "pydantic", "pyfarmhash", "pyyaml", "rich", "tenacity",
    "urllib3",
}  # fmt: skip
_TENSORFLOW = {"tensorflow", "tensorflow-transform", "tfx-bsl"}

whole = runpy.run_path(str(Path(__file__).resolve().parents[2] / "setup.py"))["ARGUMENTS"]
required = {re.split(r"[^\w-]", line)[0]: line for line in whole["install_requires"]}
setup(
    **whole
    | {
        "version": f"{whole['version']}+reader",
        "package_dir": {name: f"../../{folder}" for name, folder in whole["package_dir"].items()},
        "install_requires": [line for name, line in required.items() if name in _NEEDED],
        "extras_require": whole["extras_require"]
        | {"build": [line for name, line in required.items() if name not in _NEEDED | _TENSORFLOW]},
    }
)
