import importlib
import sys

from shardmill.user_code.code import UserCode
from shardmill.user_code.files import is_users

# It can't be pickled by value, as many a real library can't.
LIBRARY = "numbers = (n for n in range(3))\n\ndef double(x):\n    return numbers and 2 * x\n"


def test_a_library_in_a_pip_target_folder_is_not_the_users_own(tmp_path, monkeypatch):
    for folder in ("targeted", "targeted-1.0.dist-info"):
        (tmp_path / folder).mkdir()
    (tmp_path / "targeted/__init__.py").write_text(LIBRARY)
    (tmp_path / "targeted-1.0.dist-info/RECORD").write_text("targeted/__init__.py,,\n")
    (tmp_path / "beside.py").touch()
    assert is_users(str(tmp_path / "beside.py"))
    assert not is_users(str(tmp_path / "targeted/__init__.py"))

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "targeted", None)
    del sys.modules["targeted"]
    double = importlib.import_module("targeted").double
    assert UserCode(double, "", "spec", "map").shared(portable=True).value.load()(2) == 4
