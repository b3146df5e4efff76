"""However a log is rotated, and whenever the agent looks, each of its lines is stored once."""

import itertools
import os
import shutil
import subprocess
import time
from contextlib import contextmanager

import pytest
from agent import Agent, lines

SQL = "CREATE TABLE events (n BIGINT);"
LOG = "app.log"
ROTATED_TOO = "app.log*"


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL)
    return serve_for_module(project)


class Host(Agent):
    """Its agent runs with --once at each `ship`, or follows all along, or is killed after each."""

    def __init__(self, server, pattern, mode):
        super().__init__(server.project, pattern, to=[server.url])
        self.server, self.mode, self.written = server, mode, []

    def log_lines(self, *numbers, to=LOG):
        self.append(to, lines(*numbers))
        self.written += numbers

    def ship(self):
        if self.mode == "once":
            self.once()
            assert self.numbers(self.server) == sorted(self.written)
            return
        if not self.process:
            self.start()
        self.await_numbers(self.server, self.written)
        if self.mode == "killed":
            self.kill()

    def ship_and_stop(self):
        self.ship()
        if self.process:
            self.stop()

    def age(self, name):
        """A rotated file's unfinished line is sent only after its writer has had time to end it."""
        os.utime(self / name, (time.time() - 60,) * 2)

    def verify(self):
        self.ship_and_stop()
        self.once()
        assert self.numbers(self.server) == sorted(self.written)
        self.forget()
        self.log_lines(-1)
        self.ship_and_stop()
        self.once()
        assert self.numbers(self.server) == sorted(self.written)
        assert self.rejected(self.server) == []


@pytest.fixture(params=["once", "following", "killed"])
def mode(request):
    return request.param


@pytest.fixture
def new_host(server, mode):
    hosts = []

    def new_host(pattern):
        hosts.append(Host(server, pattern, mode))
        return hosts[-1]

    yield new_host
    for host in hosts:
        host.kill()


@pytest.fixture(params=[LOG, ROTATED_TOO])
def host(request, new_host):
    return new_host(request.param)


def test_two_files_that_start_with_the_same_line(new_host):
    host = new_host("*.log")
    host.log_lines(0, 1)
    host.log_lines(0, 2, to="other.log")
    host.ship()
    host.log_lines(0, to="third.log")
    host.ship()
    host.log_lines(3, to="third.log")
    host.verify()


@pytest.mark.parametrize("mode", ["once"])
@pytest.mark.parametrize("other", ["other.log", "app-2.log"])
def test_two_files_with_the_same_content(new_host, other):
    host = new_host("*.log")
    host.log_lines(*range(30))
    host.ship()
    host.log_lines(*range(30), to=other)
    host.verify()


def test_a_file_replaced_on_its_inode_by_a_longer_one(host):
    host.log_lines(1, 2)
    host.ship_and_stop()
    os.truncate(host / LOG, 0)
    host.log_lines(3, 4, 5)
    host.verify()


def test_copytruncate_with_unread_lines_and_a_new_file_past_the_offset(host):
    host.log_lines(1, 2)
    host.ship()
    host.log_lines(3)
    host.copy_and_truncate(LOG, "app.log.1")
    host.log_lines(4, 5, 6, 7)
    host.verify()


def test_a_line_and_a_rename_while_stopped(host):
    host.log_lines(1)
    host.ship_and_stop()
    host.log_lines(2)
    host.rename(LOG, "app.log.1")
    host.log_lines(3)
    host.verify()


def test_a_line_in_two_parts_and_a_last_one_without_its_newline(host):
    host.append(LOG, '{"n":12')
    host.ship_and_stop()
    host.append(LOG, '34}\n{"n":5}')
    host.written.append(1234)
    host.ship()
    host.rename(LOG, "app.log.1")
    host.written.append(5)
    host.verify()


@pytest.mark.parametrize("rotate", [Agent.rename, Agent.copy_and_truncate])
def test_generations_that_start_with_the_same_line(host, rotate):
    for generation in range(1, 4):
        host.log_lines(0)
        host.ship()
        host.log_lines(generation)
        host.ship()
        rotate(host, LOG, f"app.log-2026030{generation}")
    host.log_lines(0, 4)
    host.verify()


def test_a_renamed_file_that_is_still_written_to(host):
    host.log_lines(1)
    host.ship()
    host.rename(LOG, "app.log.1")
    host.log_lines(2)
    host.ship()
    host.log_lines(3, to="app.log.1")
    host.verify()


def test_a_file_renamed_to_a_name_of_no_pattern(host):
    host.log_lines(1, 2)
    host.ship_and_stop()
    host.log_lines(3)
    host.rename(LOG, "yesterday.txt")
    host.log_lines(4)
    host.verify()


def test_unread_lines_in_a_compressed_rotation(host):
    host.log_lines(*range(20_000))
    host.ship_and_stop()
    host.log_lines(*range(20_000, 20_010))
    host.rename(LOG, "app.log.1")
    host.compress("app.log.1")
    host.log_lines(30_000)
    host.verify()


@pytest.mark.parametrize("rotate", [Agent.rename, Agent.copy_and_truncate])
def test_several_rotations_while_stopped(host, rotate):
    host.log_lines(1, 2)
    host.ship_and_stop()
    for generation in range(1, 5):
        host.log_lines(10 * generation, 10 * generation + 1)
        for number in range(generation - 1, 0, -1):
            host.rename(f"app.log.{number}.gz", f"app.log.{number + 1}.gz")
        rotate(host, LOG, "app.log.1")
        host.compress("app.log.1")
    host.log_lines(99)
    host.verify()


def test_a_file_that_came_and_was_rotated_while_stopped(host):
    host.ship_and_stop()
    host.log_lines(1, 2)
    host.rename(LOG, "app.log.1")
    host.log_lines(3)
    host.verify()


def test_the_state_is_lost_across_a_rotation(new_host):
    host = new_host(ROTATED_TOO)
    for generation in range(1, 4):
        host.log_lines(0, generation)
        host.ship_and_stop()
        host.forget()
        host.log_lines(10 + generation)
        host.rename(LOG, f"app.log-2026030{generation}")
        host.compress(f"app.log-2026030{generation}")
    host.verify()


def test_old_rotations_are_shipped_only_if_the_glob_names_them(new_host):
    for pattern, expected in [(LOG, [3]), (ROTATED_TOO, [1, 2, 3])]:
        host = new_host(pattern)
        for n, name in enumerate(["app.log.2", "app.log.1", LOG], 1):
            host.append(name, lines(n))
            host.age(name)
        host.compress("app.log.2")
        host.written += expected
        host.verify()


def test_a_file_deleted_and_made_again_with_the_same_first_line(host):
    host.log_lines(0, 1)
    host.ship()
    (host / LOG).unlink()
    host.log_lines(0, 2)
    host.verify()


def test_a_file_replaced_by_a_longer_copy_of_itself(host):
    """As rsync and editors do."""
    host.log_lines(1, 2)
    host.ship()
    shutil.copyfile(host / LOG, host / ".draft")
    host.log_lines(3, to=".draft")
    host.rename(".draft", LOG)
    host.verify()


def test_files_restored_on_other_inodes(host):
    host.log_lines(1)
    host.ship()
    host.rename(LOG, "app.log.1")
    host.log_lines(2)
    host.ship_and_stop()
    for name in [LOG, "app.log.1"]:
        shutil.copy2(host / name, host / ".draft")
        host.rename(".draft", name)
    host.log_lines(3)
    host.verify()


@pytest.mark.parametrize("rotate", [Agent.rename, Agent.copy_and_truncate])
def test_rotations_while_stopped_after_only_a_first_line_that_all_share(host, rotate):
    host.log_lines(0)
    host.ship_and_stop()
    for generation in range(1, 4):
        host.log_lines(generation)
        rotate(host, LOG, f"app.log-2026030{generation}")
        host.compress(f"app.log-2026030{generation}")
        host.log_lines(0)
    host.verify()


@pytest.mark.parametrize("mode", ["following"])
def test_a_file_deleted_while_open(host):
    host.log_lines(1)
    host.ship()
    with (host / LOG).open("a") as writer:
        (host / LOG).unlink()
        writer.write(lines(2))
    host.written.append(2)
    host.log_lines(3)
    host.verify()


def test_a_symlink_that_moves_on_to_a_new_file(host):
    (host / "pods").mkdir()
    for generation in range(3):
        host.log_lines(generation, to=f"pods/{generation}.txt")
        (host / ".link").symlink_to(f"pods/{generation}.txt")
        host.rename(".link", LOG)
        host.ship()
        host.log_lines(10 + generation)
        host.ship()
    host.verify()


@pytest.mark.parametrize("mode", ["once", "following"])
def test_a_symlink_whose_target_is_rotated(new_host):
    """As in /var/log/containers."""
    host = new_host(LOG)
    (host / "pods").mkdir()
    (host / LOG).symlink_to("pods/0.log")
    host.log_lines(1, 2)
    host.ship()
    host.log_lines(3)
    host.rename("pods/0.log", "pods/0.log.20260301-120000")
    host.log_lines(4)
    host.verify()


def test_a_symlink_beside_its_target_and_one_that_leads_nowhere(new_host):
    host = new_host("*.log")
    host.log_lines(1, 2)
    (host / "current.log").symlink_to(LOG)
    (host / "broken.log").symlink_to("missing")
    host.ship()
    host.log_lines(3)
    host.verify()


def test_copytruncate_under_a_writer_that_does_not_append(host):
    with (host / LOG).open("wb", buffering=0) as writer:

        def write(*numbers):
            writer.write(lines(*numbers).encode())
            host.written += numbers

        for generation in range(1, 4):
            write(*range(1000 * generation, 1000 * generation + 900))
            host.ship()
            write(generation)
            host.copy_and_truncate(LOG, f"app.log-2026030{generation}")
        write(99)
    assert (host / LOG).read_bytes().startswith(bytes(10_000))
    host.verify()


def test_a_folder_that_comes_later_and_is_replaced(new_host):
    host = new_host("**/app.log")
    host.ship()
    (host / "a/b").mkdir(parents=True)
    host.log_lines(1, 2, to="a/b/app.log")
    host.ship()
    host.rename("a", "z")
    (host / "a/b").mkdir(parents=True)
    host.log_lines(3, to="z/b/app.log")
    host.log_lines(4, to="a/b/app.log")
    host.verify()


def logrotate(host, round, options):
    # A date in the name allows one rotation a day, unless the format itself differs.
    directives = ["rotate 50", f"dateformat -%Y%m%d{round:02}", *options]
    config = host / "logrotate.conf"
    config.write_text(f"{host / LOG} {{\n" + "\n".join(directives) + "\n}\n")
    config.chmod(0o644)
    program = shutil.which("logrotate", path=f"{os.environ['PATH']}:/usr/sbin")
    assert program, "logrotate is not installed"
    subprocess.run([program, "--force", "--state", host / "logrotate.state", config], check=True)


@contextmanager
def writing(host):
    with (host / LOG).open("ab", buffering=0) as file:

        def write(count):
            for n in itertools.islice(itertools.count(len(host.written)), count):
                file.write(lines(n).encode())
                host.written.append(n)

        yield write


@pytest.mark.parametrize("mode", ["following", "once"])
@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        (LOG, "create"),
        (ROTATED_TOO, "create"),
        (LOG, "create,compress,delaycompress"),
        (ROTATED_TOO, "create,compress,delaycompress"),
        (LOG, "create,dateext"),
        (ROTATED_TOO, "create,dateext,compress,delaycompress"),
        ("**/app.log*", "create,olddir old,createolddir,compress,delaycompress"),
        ("app*.log*", "create,extension .log,compress,delaycompress"),
    ],
)
def test_logrotate_with_a_writer_that_reopens(new_host, pattern, options):
    host = new_host(pattern)
    for round in range(8):
        with writing(host) as write:
            write(200)
            if round % 3 == 0:
                host.ship()
            logrotate(host, round, options.split(","))
            write(20)
    host.verify()


@pytest.mark.parametrize("mode", ["following", "once"])
@pytest.mark.parametrize("options", ["nocompress", "compress", "dateext,compress"])
def test_logrotate_with_copytruncate(host, options):
    """The writer pauses, as logrotate itself loses what comes between its copy and its cut."""
    with writing(host) as write:
        for round in range(8):
            write(200)
            if round % 3 == 0:
                host.ship()
            write(20)
            logrotate(host, round, ["copytruncate", *options.split(",")])
    host.verify()
