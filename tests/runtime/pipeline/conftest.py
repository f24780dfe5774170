import pytest
from helpers.runner import make_offset_derainer


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_with_derainer(cli, monkeypatch):
    """Return a function that runs the `run` command with a given fake derainer."""

    def run(derainer, arguments):
        monkeypatch.setattr("edge_derain.runtime.commands.run.open_derainer", lambda *_: derainer)
        return cli("run", *arguments.split())

    return run


@pytest.fixture
def run_identity_model(run_with_derainer):
    """Return a function that runs the `run` command with a model that returns its input."""

    def run(source, output_path, options=""):
        outcome = run_with_derainer(
            make_offset_derainer(0), f"{source} --out {output_path} {options}"
        )
        assert outcome.status == 0 and "warning" not in outcome.err, outcome.err
        return output_path

    return run
