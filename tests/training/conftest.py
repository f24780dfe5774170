import pytest


@pytest.fixture(autouse=True)
def _skip_preservation_unless_under_test(request):
    if "preservation" not in request.node.name:
        request.getfixturevalue("skip_training_preservation")
