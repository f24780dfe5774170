import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from edge_derain import Derainer
from edge_derain.runtime import disk_cache
from edge_derain.runtime.inference.backends import compiled_cache
from edge_derain.runtime.inference.backends.compiled_cache import load_or_build
from edge_derain.runtime.inference.backends.imports import import_openvino

MAX_ENTRY_COUNT = 8


def fetch_entry(key="key"):
    """Return a string that says whether the entry was built or loaded."""
    return load_or_build(
        "test", [key], lambda content: f"loaded {content.decode()}", lambda: ("built", b"it")
    )


def start_process(code):
    preamble = f"import os, signal; from {compiled_cache.__name__} import load_or_build\n"
    return subprocess.Popen([sys.executable, "-c", preamble + code])


def test_cache_hits_only_for_same_key():
    assert [fetch_entry(), fetch_entry(), fetch_entry("other")] == ["built", "loaded it", "built"]


@pytest.mark.parametrize("corrupt", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?"])
def test_cache_replaces_corrupt_entry(compiled_cache_directory, corrupt):
    fetch_entry()
    (entry,) = (compiled_cache_directory / "test").iterdir()
    entry.write_bytes(corrupt(entry.read_bytes()))
    assert [fetch_entry(), fetch_entry()] == ["built", "loaded it"]


def test_cache_evicts_least_recently_used_entries(compiled_cache_directory, monkeypatch):
    monkeypatch.setattr(compiled_cache, "MAX_ENTRY_COUNT", MAX_ENTRY_COUNT)
    for key in range(MAX_ENTRY_COUNT):
        fetch_entry(key)
    for entry in (compiled_cache_directory / "test").iterdir():
        os.utime(entry, (1, 1))
    fetch_entry(0)
    for key in range(MAX_ENTRY_COUNT - 1):
        fetch_entry(f"new {key}")
    assert len([*(compiled_cache_directory / "test").iterdir()]) == MAX_ENTRY_COUNT
    assert [fetch_entry(0), fetch_entry(1)] == ["loaded it", "built"]


@pytest.mark.parametrize("home", ["unwritable", "missing"])
def test_cache_without_home_directory_compiles_and_warns_once(home, tmp_path, monkeypatch):
    def find_home():
        if home == "missing":
            raise RuntimeError("Could not determine home directory.")
        (tmp_path / "file").touch()  # even root cannot create a directory under a file
        return tmp_path / "file"

    warnings = []
    monkeypatch.delenv("EDGE_DERAIN_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", find_home)
    monkeypatch.setattr(disk_cache.log, "warning", lambda text, *_: warnings.append(text))
    assert [fetch_entry(), fetch_entry(), fetch_entry("other")] == ["built", "loaded it", "built"]
    assert len(warnings) == 1 and "EDGE_DERAIN_CACHE" in warnings[0]


def test_cache_has_no_entry_after_kill_during_write():
    killed = start_process(
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\n"
        "load_or_build('test', ['key'], None, lambda: (1, b'half'))"
    )
    assert killed.wait() == -signal.SIGKILL
    assert [fetch_entry(), fetch_entry()] == ["built", "loaded it"]


def test_cache_is_atomic_across_processes():
    code = (
        "def load(content): assert content in (b'a' * 50000, b'b' * 50000)\n"  # None: always stale
        "for i in range(80): load_or_build('test', [i % 40], load, lambda: (1, b'{}' * 50000))"
    )
    assert [process.wait() for process in [start_process(code.format(c)) for c in "ab"]] == [0, 0]


def test_openvino_loads_cached_model_without_compiling(export_bundle, frame, monkeypatch, tmp_path):
    expected = Derainer(export_bundle())(frame)
    (deleted_directory := tmp_path / "gone").mkdir()
    monkeypatch.chdir(deleted_directory)
    deleted_directory.rmdir()  # a working directory that even root cannot write to
    monkeypatch.setattr(import_openvino().Core, "compile_model", None)
    result = Derainer(export_bundle())(frame)
    np.testing.assert_equal((result.image, result.codes), (expected.image, expected.codes))


def test_openvino_recompiles_incompatible_cache_entry(
    export_bundle, frame, compiled_cache_directory
):
    expected = Derainer(export_bundle())(frame).image
    for entry in (compiled_cache_directory / "openvino").iterdir():
        compiled_cache._write_entry("openvino", entry.name, b"from another build")
    np.testing.assert_array_equal(Derainer(export_bundle())(frame).image, expected)
