"""A hub on loopback, which the real clients talk to."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest


class Hub(http.server.ThreadingHTTPServer):
    """Serves one repository, `owner/name`, with a folder for each revision."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.revisions, self.requests = root, {}, []
        self.state = "up"  # or "gated", "unlisted", "busy", "hanging-up", "silent"
        self.closing = threading.Event()

    def folder(self, revision="main"):
        """Return the folder that holds a revision's files."""
        commit = hashlib.sha1(revision.encode()).hexdigest()
        self.revisions[revision] = self.revisions[commit] = self.root / commit
        (self.root / commit).mkdir(parents=True, exist_ok=True)
        return self.root / commit

    @property
    def downloads(self):
        return [
            path.split("/", 5)[5] for method, path in self.requests if method == "GET" and "/resolve/" in path
        ]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append((self.command, path))
        if hub.state == "silent":
            hub.closing.wait()
        if hub.state in ("silent", "hanging-up"):
            return None
        if hub.state == "busy":
            return self.answer(503)

        is_api = path.startswith("/api/models/")
        owner, name, *rest = path.removeprefix("/api/models").strip("/").split("/")
        if is_api and hub.state == "unlisted":
            return self.answer(404)
        if (owner, name) != ("owner", "name"):
            return self.answer(401, error="RepoNotFound")
        action, revision, *inner = map(urllib.parse.unquote, rest or ["revision", "main"])
        if revision not in hub.revisions:
            return self.answer(404, error="RevisionNotFound")
        folder = hub.revisions[revision]
        names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        if action == "revision":
            info = {"id": "owner/name", "sha": folder.name, "siblings": [{"rfilename": n} for n in names]}
            return self.answer(200, json.dumps(info).encode())
        if hub.state == "gated":
            return self.answer(401, error="GatedRepo")
        if action != "resolve" or "/".join(inner) not in names:
            return self.answer(404, error="EntryNotFound", commit=folder.name)
        return self.answer(200, folder.joinpath(*inner).read_bytes(), commit=folder.name)

    do_HEAD = do_GET

    def answer(self, status, body=b"", error=None, commit=None):
        self.send_response(status)
        headers = {"X-Error-Code": error, "X-Repo-Commit": commit, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            if value:
                self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """Every request of the hub's client goes to this server, and its cache starts empty."""
    library = pytest.importorskip("huggingface_hub")
    from huggingface_hub.utils._http import default_client_factory

    server = Hub(tmp_path / "served")

    def to_the_server(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.server_port)

    def client():
        made = default_client_factory()
        made.event_hooks["request"].append(to_the_server)
        return made

    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("GRAPHCHECK_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(library.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(library.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(library.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    library.set_client_factory(client)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()
    library.set_client_factory(default_client_factory)
