import shutil

import pytest

from tests.build.processes import Sandbox


@pytest.fixture
def sandbox(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


@pytest.fixture(scope="session")
def filled_cache(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("filled"))
    sandbox.run()
    return sandbox.cache


@pytest.fixture
def warm_sandbox(sandbox, filled_cache):
    """Its cache has the default kernel of `write_and_check`."""
    shutil.copytree(filled_cache, sandbox.cache)
    return sandbox
