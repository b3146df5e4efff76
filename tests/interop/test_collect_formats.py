"""A lake in ledger format 4, with its log, a relay's spool and an agent's state, goes on."""

import shutil
from pathlib import Path

from agent import Agent

STORED = Path(__file__).parents[2] / "crates/penstock/tests/lakes/format-4"


def test_what_was_stored_is_there_once(project, serve):
    shutil.copytree(STORED, project.folder, dirs_exist_ok=True)
    server = serve(project)
    assert server.rows("SELECT n FROM events ORDER BY n") == [[1], [2], [4]]

    serve(project, "relay", "--to", server.url, "--spool", "spool")
    server.await_rows("SELECT n FROM events ORDER BY n", [[1], [2], [4], [8]])

    agent = Agent(project, "app.log", to=[server.url])
    shutil.copy(STORED / "app.log", agent.folder)
    shutil.copytree(STORED / "agent-state", agent / "state")
    state = agent / "state/events.json"
    state.write_text(state.read_text().replace("/srv/example", str(agent.folder)))
    agent.append("app.log", '{"n":16}\n')
    assert "accepted=1 rejected=0 duplicate=0" in agent.once()
    assert server.value("SELECT sum(n) FROM events") == 31


def test_a_folder_that_is_renamed_is_not_shipped_again(project, serve):
    project.define("CREATE TABLE events (n BIGINT);")
    server = serve(project)
    agent = Agent(project, to=[server.url])
    (agent / "old").mkdir()
    agent.append("old/app.log", '{"n":1}\n')
    agent.once("old/*.log")
    agent.rename("old", "new")
    agent.append("new/app.log", '{"n":2}\n')
    agent.once("new/*.log")
    assert server.rows("SELECT n FROM events ORDER BY n") == [[1], [2]]
