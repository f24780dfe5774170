import pytest

from edge_derain.runtime.errors import DerainError
from edge_derain.settings import Settings, read_settings


class Site(Settings):
    name: str
    cameras: int


TEXT = '# the north gate\r\nname = "Köln"\r\ncameras = 2\r\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_read_settings_accepts_utf8_and_utf16(tmp_path, encoding):
    (tmp_path / "site.toml").write_bytes(TEXT.encode(encoding))
    assert read_settings(tmp_path / "site.toml", Site) == Site(name="Köln", cameras=2)


def test_read_settings_rejects_legacy_code_page(tmp_path):
    (tmp_path / "site.toml").write_bytes(TEXT.encode("cp1252"))
    with pytest.raises(DerainError, match="Save it as UTF-8"):
        read_settings(tmp_path / "site.toml", Site)
