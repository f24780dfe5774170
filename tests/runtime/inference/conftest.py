import sys
from itertools import islice

import numpy as np
import pytest
from helpers.fake_cuda import FakeCuda
from helpers.fake_tensorrt import make_fake_tensorrt

from edge_derain.runtime import system_info
from edge_derain.runtime.benchmark.frames import iter_rainy_frames, render_textured_scene
from edge_derain.runtime.inference.backends import compiled_cache
from edge_derain.runtime.inference.backends import cuda as cuda_backend


@pytest.fixture(autouse=True)
def compiled_cache_directory(tmp_path, monkeypatch):
    """Use an empty cache for each test, and return its directory of compiled models."""
    monkeypatch.setenv("EDGE_DERAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiled_cache, "_memory_entries", {})
    return tmp_path / "cache" / "compiled"


@pytest.fixture
def frame(rainy_pairs):
    return np.ascontiguousarray(rainy_pairs[0][0][:37, :50])


@pytest.fixture
def clip():
    """Five frames of a fixed camera in rain."""
    return [*islice(iter_rainy_frames(render_textured_scene(150, 101), is_moving=False), 5)]


@pytest.fixture
def write_system_files(tmp_path, monkeypatch):
    """Return a function that writes `{path: text}` into an otherwise empty fake system root."""
    monkeypatch.setattr(system_info, "ROOT", tmp_path / "root")

    def write_files(files):
        for name, text in files.items():
            path = system_info.ROOT / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)

    return write_files


@pytest.fixture
def fake_jetson(write_system_files):
    write_system_files({"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3"})


@pytest.fixture
def cuda(monkeypatch):
    driver = FakeCuda()
    monkeypatch.setattr(cuda_backend, "load_cuda_driver", lambda: driver.library)
    yield driver
    assert not driver.api_violations
    _DRIVERS.append(driver)


_DRIVERS = []  # keeps drivers alive, because buffers may be finalized after their test


@pytest.fixture
def install_tensorrt(cuda, monkeypatch):
    def install_fake_module(version="10.3.0"):
        monkeypatch.setitem(sys.modules, "tensorrt", make_fake_tensorrt(version, cuda))
        return sys.modules["tensorrt"]

    return install_fake_module


@pytest.fixture
def block_imports(monkeypatch):
    """Return a function that makes the named modules fail to import."""
    return lambda *modules: [monkeypatch.setitem(sys.modules, name, None) for name in modules]
