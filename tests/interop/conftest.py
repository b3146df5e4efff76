import os
from pathlib import Path

import pytest
from project import Project


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    program = Path(os.environ.get("PENSTOCK", ""))
    if not program.is_file():
        pytest.fail("Set PENSTOCK to the path of a built penstock program.", pytrace=False)
    return lambda: Project(program.resolve(), tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(new_project):
    return new_project()
