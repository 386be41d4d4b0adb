"""A fake schema registry on loopback, with the subset of Confluent's API that its serializers and trimtab use."""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import override
from urllib.parse import parse_qs, unquote, urlsplit
from uuid import UUID


def split_context(subject):
    """Return the subject's context, which is "" for the default one, and its name."""
    return re.fullmatch(r"(?::(\.[^:]*):)?(.*)", subject).groups("")


class _RegistryHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        """Register a schema unless its subject already has it. Its version equals its id, which is by context."""
        subject = unquote(urlsplit(self.path).path.split("/")[2])
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        schemas = self.server.schemas
        for schema in schemas:
            if (schema["subject"], schema["schema"]) == (subject, request["schema"]):
                return self.send_json(200, schema)
        schema_id = 1 + sum(split_context(schema["subject"])[0] == split_context(subject)[0] for schema in schemas)
        guid = str(UUID(int=len(schemas) + 1))
        schemas.append(schema := request | {"subject": subject, "id": schema_id, "version": schema_id, "guid": guid})
        return self.send_json(200, schema)

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        if server.down:
            return self.send_json(503, {"error_code": 50003, "message": "Service unavailable"})
        if server.expected_authorization and self.headers["Authorization"] != server.expected_authorization:
            return self.send_json(401, {"error_code": 401, "message": "Unauthorized"})
        for pattern, error_code in server.error_codes.items():
            if re.search(pattern, self.path):
                return self.send_json(error_code // 100, {"error_code": error_code, "message": "Injected"})
        if url.path == "/schemas/types":
            return self.send_json(200, ["AVRO", "JSON", "PROTOBUF"])
        match unquote(url.path).split("/")[1:]:
            case ["schemas", "ids", schema_id, *_] if int(schema_id) < 2**31:  # The id is a Java int.
                schema = self.find_by_id(int(schema_id), parse_qs(url.query).get("subject", [""])[0])
            case ["schemas", "guids", guid]:
                schema = self.find_schema(guid=guid)
            case ["subjects", *subject_parts, "versions", version]:
                if not (schema := self.find_schema(subject="/".join(subject_parts), version=int(version))):
                    return self.send_json(404, {"error_code": 40401, "message": "Subject not found"})
            case _:
                return self.send_json(404, {"error_code": 404, "message": "Not found"})
        if not schema:
            return self.send_json(404, {"error_code": 40403, "message": "Not found"})
        if url.path.endswith("/versions"):
            return self.send_json(200, [{"subject": schema["subject"], "version": schema["version"]}])
        if schema.get("schemaType") == "PROTOBUF" and "format=serialized" not in url.query:
            schema = schema | {"schema": 'syntax = "proto3";'}  # A real registry returns the text of the .proto file.
        return self.send_json(200, schema)

    def find_schema(self, **fields):
        return next((schema for schema in self.server.schemas if fields.items() <= schema.items()), None)

    def find_by_id(self, schema_id, subject):
        """Prefer the subject in the default context, then the subject in any context, then the default context."""
        candidates = [
            (*split_context(item["subject"]), item) for item in self.server.schemas if item["id"] == schema_id
        ]
        candidates.sort(key=lambda candidate: (candidate[1] != subject, candidate[0]))
        return next((schema for context, name, schema in candidates if name == subject or not context), None)

    def send_json(self, status_code, body):
        content = json.dumps(body).encode()
        self.send_response(status_code)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    @override
    def log_message(self, *_):
        pass


@contextmanager
def start_schema_registry():
    """Yield a server with `url`. Set `down` to make GET requests fail, or `expected_authorization` to require it.

    `error_codes` has the registry's error code to answer with, by a pattern of the request's path and query.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _RegistryHandler) as server:
        server.schemas, server.down, server.expected_authorization = [], False, None
        server.error_codes = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        yield server
        server.shutdown()
