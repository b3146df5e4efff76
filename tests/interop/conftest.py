import os
from pathlib import Path

import pytest
from project import Project
from server import Server


@pytest.fixture(scope="session")
def new_project(tmp_path_factory):
    program = Path(os.environ.get("PENSTOCK", ""))
    if not program.is_file():
        pytest.fail("Set PENSTOCK to the path of a built penstock program.", pytrace=False)
    return lambda: Project(program.resolve(), tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(new_project):
    return new_project()


def _servers():
    started = []

    def serve(project, *arguments, **client):
        started.append(Server(project, *arguments, **client))
        return started[-1].start()

    yield serve
    for server in started:
        server.kill()
    for server in started:
        assert "panicked" not in server.log()


serve = pytest.fixture(_servers, name="serve")
serve_for_module = pytest.fixture(_servers, name="serve_for_module", scope="module")
