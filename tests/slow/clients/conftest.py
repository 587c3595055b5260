from contextlib import suppress

import pytest

from baton.engine.hub import find_model
from baton.protocol.errors import StartupError

TOOL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    """Download the model now, since the tests are about to leave the network."""
    if any("tool_model" in item.fixturenames for item in session.items):
        with suppress(StartupError):  # Its tests will say why.
            find_model(TOOL_MODEL)


@pytest.fixture(scope="session")
def tool_model():
    """The folder of a model that was trained to call functions."""
    return find_model(TOOL_MODEL)
