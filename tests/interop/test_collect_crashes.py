"""Agents, relays and a server are killed and cut off at random, and every line is stored once."""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack

import pytest
from agent import Agent, await_delivery, lines
from link import Link
from server import eventually, in_background

SQL = "CREATE TABLE events (n BIGINT NOT NULL, note TEXT);"
FAULTS = 40
SEEDS = range(*map(int, os.environ.get("SEEDS", "0..6").split("..")))


class Program:
    """Writes numbered lines, which it may leave unfinished for a while, and rotates its log."""

    log, header = "app.log", ""

    def __init__(self, host, seed):
        self.host, self.random = host, random.Random(seed)
        self.written = self.rotations = 0
        self.unwritten = self.header

    def step(self):
        count = self.random.choice([1, 1, 1, 3, 20, 200])
        text = self.unwritten + self.records(range(self.written, self.written + count))
        self.written += count
        must_rotate = self.random.random() < 0.04
        is_whole = must_rotate or self.random.random() < 0.7
        end = len(text) if is_whole else self.random.randrange(len(text))
        self.host.append(self.log, text[:end])
        self.unwritten = text[end:]
        if must_rotate:
            self.rotations += 1
            self.rotate()
            self.unwritten = self.header
        time.sleep(self.random.uniform(0, 0.04))

    def finish(self):
        self.host.append(self.log, self.unwritten)

    def records(self, numbers):
        return lines(*numbers)


class Renaming(Program):
    def rotate(self):
        for number in range(self.rotations - 1, 1, -1):
            self.host.rename(f"app.log.{number}.gz", f"app.log.{number + 1}.gz")
        if self.rotations > 1:
            self.host.rename("app.log.1", "app.log.2")
            self.host.compress("app.log.2")
        self.host.rename("app.log", "app.log.1")


class Truncating(Program):
    def rotate(self):
        for number in range(self.rotations - 1, 0, -1):
            self.host.rename(f"app.log.{number}", f"app.log.{number + 1}")
        self.host.copy_and_truncate("app.log", "app.log.1")


class DatedCsv(Program):
    log, header = "app.csv", "note,n\n"

    def records(self, numbers):
        return "".join(f'"two\nlines",{n}\n' if n % 7 == 0 else f"one,{n}\n" for n in numbers)

    def rotate(self):
        self.host.rename("app.csv", f"app.csv-{20260000 + self.rotations}")


class Faults:
    def __init__(self, seed, agents, servers, links):
        self.random = random.Random(seed)
        self.agents, self.servers, self.links = agents, servers, links

    def inject(self):
        kinds = [self.kill_agent, self.kill_server, self.break_link, self.revive, self.heal]
        self.random.choices(kinds, weights=[5, 3, 4, 2, 2])[0]()
        time.sleep(self.random.uniform(0, 0.4))

    def kill_agent(self):
        agent = self.random.choice(self.agents)
        agent.kill()
        if self.random.random() < 0.35:
            agent.forget()
        if self.random.random() < 0.7:
            agent.start()

    def kill_server(self):
        server = self.random.choice(self.servers)
        server.kill()
        if self.random.random() < 0.7:
            server.start()

    def break_link(self):
        link = self.random.choice(self.links)
        self.random.choice([link.cut, link.refuse, link.drop_replies, link.drop_replies])()

    def revive(self):
        for it in [it for it in self.servers if not it.url]:
            it.start()
        for it in [it for it in self.agents if not it.process]:
            it.start()

    def heal(self):
        for link in self.links:
            link.heal()


@pytest.mark.parametrize("seed", SEEDS)
def test_every_line_is_stored_once(project, serve, seed):
    project.define(SQL, flush_after="500 milliseconds")
    with ExitStack() as stack:
        links = []

        def link_to(target):
            links.append(stack.enter_context(Link(target)))
            return links[-1].url

        server = serve(project)
        spooling = serve(project, "relay", "--to", link_to(server), "--spool", "spool")
        stateless = serve(project, "relay", "--to", link_to(server))
        routes = [link_to(spooling), link_to(stateless)]
        programs = []
        for at, kind in enumerate([Renaming, Truncating, DatedCsv]):
            # An agent that has lost its state finds only the rotated files that its glob names.
            agent = Agent(project, f"{kind.log}*", to=routes[:: (-1) ** (seed + at)])
            programs.append(kind(stack.enter_context(agent.following()), f"{seed}/{at}"))
        agents = [it.host for it in programs]
        faults = Faults(seed, agents, [server, spooling, stateless], links)

        with in_background(*(it.step for it in programs)):
            for _ in range(FAULTS):
                faults.inject()
        for program in programs:
            program.finish()
        faults.heal()
        faults.revive()

        def faults_in_table():
            found = {}
            for program in programs:
                stored = Counter(program.host.numbers(server))
                written = Counter(range(program.written))
                for fault, numbers in [("lost", written - stored), ("doubled", stored - written)]:
                    if numbers:
                        found[type(program).__name__, fault] = len(numbers), min(numbers)
            return found

        eventually(lambda: all(it != "lost" for _, it in faults_in_table()), faults_in_table, 0.3)
        # Whatever is still on its way could only be a double.
        for agent in agents:
            agent.kill()
            agent.once()
        await_delivery(spooling)
        assert faults_in_table() == {}
        assert server.rows("SELECT source, raw, reason FROM events_rejected") == []
