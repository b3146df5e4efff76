"""A stand-in for a schema registry: the part of Confluent's REST API that a consumer reads."""

import io
import json
import re
import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import fastavro


class Registry(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.subjects = {}, {}
        self.login, self.outage, self.requests = None, None, 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def register(self, schema, subject="events-value", references=None, kind=None):
        """`references` gives a subject for each type's name. Returns the schema's id."""
        entry = {"schema": json.dumps(schema)} | ({"schemaType": kind} if kind else {})
        if references:
            entry["references"] = [
                {"name": name, "subject": it, "version": len(self.subjects[it])}
                for name, it in references.items()
            ]
        number = len(self.schemas) + 1
        self.schemas[number] = entry
        self.subjects.setdefault(subject, []).append(number)
        return number

    def close(self):
        self.shutdown()
        self.server_close()

    def answer(self, path, authorization):
        if self.login and authorization != f"Basic {b64encode(self.login.encode()).decode()}":
            return _failure(401, "Unauthorized")
        if found := re.fullmatch(r"/schemas/ids/(\d+)", path):
            entry = self.schemas.get(int(found[1]))
            return (200, entry) if entry else _failure(40403, f"Schema {found[1]} not found")
        if found := re.fullmatch(r"/subjects/([^/]+)/versions/(\d+)", path):
            subject, version = unquote(found[1]), int(found[2])
            if subject not in self.subjects:
                return _failure(40401, f"Subject '{subject}' not found.")
            if not 1 <= version <= len(self.subjects[subject]):
                return _failure(40402, f"Version {version} not found.")
            number = self.subjects[subject][version - 1]
            named = {"subject": subject, "version": version, "id": number}
            return 200, named | self.schemas[number]
        return _failure(404, "HTTP 404 Not Found")


def _failure(code, message):
    return int(str(code)[:3]), {"error_code": code, "message": message}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server
        registry.requests += 1
        if registry.outage == "hang up":
            return
        if registry.outage:
            status, answer = _failure(registry.outage, "Error in the backend data store")
        else:
            status, answer = registry.answer(
                urlsplit(self.path).path, self.headers["Authorization"]
            )
        body = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def record(name="Event", /, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def encoded(schema, value):
    out = io.BytesIO()
    fastavro.schemaless_writer(out, schema, value)
    return out.getvalue()


def framed(number, schema, value):
    return b"\0" + number.to_bytes(4) + encoded(schema, value)
