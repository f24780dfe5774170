"""The Dockerfile, the Compose file, the systemd unit and the README of a bundle."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from edge_derain.bundling.data_terms import DataTerms
from edge_derain.bundling.profiles import load_profile
from edge_derain.bundling.setup_files import render_setup_files
from edge_derain.runtime.inference.bundle import Bundle


@pytest.mark.parametrize(("target", "expected"), [("arm", True), ("jetson", False)])
def test_container_files_are_omitted_for_tensorrt(export_bundle, target, expected):
    bundle = replace(Bundle.open(export_bundle()), target=target)
    files = render_setup_files(bundle, load_profile(target), [])
    assert ("Dockerfile" in files) == ("compose.yaml" in files) == expected


def test_readme_escapes_markup_in_description_and_model_name(export_bundle):
    markup = "<script>a_b</script>\n\n[c](d) _e_"
    profile = load_profile("x86").model_copy(update={"description": markup})
    terms = [DataTerms(markup, ["For non-commercial use only."])]
    readme = render_setup_files(Bundle.open(export_bundle()), profile, terms)["README.md"]
    assert "<script" not in readme
    assert readme.count(r"&lt;script&gt;a_b&lt;/script&gt; \[c\](d) \_e\_") == 3


def test_dockerfile_copies_every_bundle_file_and_no_other(export_bundle):
    dockerfile = (export_bundle() / "Dockerfile").read_text()
    copies = map(json.loads, re.findall(r"^COPY \S+ (\[.*)", dockerfile, re.MULTILINE))
    sources = {export_bundle() / source for paths in copies for source in paths[:-1]}
    assert sources == set(export_bundle().iterdir())


def test_compose_file_is_valid_and_serves_only_loopback_by_default(export_bundle):
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    command = [
        "docker-compose",
        "--file",
        export_bundle() / "compose.yaml",
        "config",
        "--format",
        "json",
    ]
    assert "set it in .env" in subprocess.run(command, capture_output=True, text=True).stderr
    variables = {"CAMERA_1": "rtsp://a/1", "CAMERA_2": "rtsp://b/2", "RTSP_PASSWORD": "hunter2"}
    services = json.loads(subprocess.check_output(command, env=os.environ | variables))["services"]
    assert [port["host_ip"] for port in services["mediamtx"]["ports"]] == ["127.0.0.1"]
    for number in (1, 2):
        service = services[f"camera{number}"]
        assert service["environment"]["CAMERA"] == variables[f"CAMERA_{number}"]
        assert service["command"][:4] == ["run", "env:CAMERA", "--out", "env:OUT"]
        assert "--retry" in service["command"]


def test_systemd_unit_has_static_user_and_retries_logins_in_process(export_bundle):
    unit = (export_bundle() / "derain@.service").read_text()
    assert "DynamicUser" not in unit and "--retry $OPTIONS" in unit
