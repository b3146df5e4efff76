"""A project folder, driven through the command line."""

import json
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq


class Project:
    def __init__(self, program, folder):
        self.program = program
        self.folder = folder

    def attempt(self, *arguments, stdin=b""):
        command = [self.program, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.folder, input=stdin, capture_output=True, timeout=300
        )

    def penstock(self, *arguments):
        done = self.attempt(*arguments)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def demo(self, example, rows, start="2026-03-01T00:00:00Z", hours=24):
        span = ["--start", start, "--hours", hours]
        self.penstock("demo", ".", "--example", example, "--rows", rows, *span, "--no-run")

    def define(self, sql, **settings):
        self.configure(**settings)
        self.write("test.sql", sql)

    def configure(self, **settings):
        lines = (f'{key} = "{value}"\n' for key, value in ({"name": "test"} | settings).items())
        self.write("penstock.toml", "".join(lines))

    def set_timezone(self, zone):
        settings = self.folder / "penstock.toml"
        settings.write_text(f'timezone = "{zone}"\n{settings.read_text()}')

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")

    def append(self, name, text):
        with (self.folder / name).open("a", encoding="utf-8") as file:
            file.write(text)

    def sql(self, query):
        output = self.penstock("sql", "--format", "parquet", query)
        return pq.read_table(pa.BufferReader(output))

    def jsonl(self, query):
        output = self.penstock("sql", "--format", "jsonl", query)
        return [json.loads(line) for line in output.splitlines()]

    def table(self, name, schema="public"):
        return self.folder / "lake" / schema / name

    def delta_log(self, name, pattern):
        return sorted((self.table(name) / "_delta_log").glob(pattern))

    def operations(self, name):
        """Of the commits that the table's Delta log still holds."""
        text = "\n".join(path.read_text() for path in self.delta_log(name, "*.json"))
        actions = (json.loads(line) for line in text.splitlines() if line)
        return [it["commitInfo"]["operation"] for it in actions if "commitInfo" in it]


def json_lines(rows):
    return "".join(json.dumps(row, default=str, ensure_ascii=False) + "\n" for row in rows)
