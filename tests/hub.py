"""A stand-in for the Hugging Face hub on loopback, serving folders as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def hub(repositories, token):
    """Yield its URL, and a list that records each file sent. A file `.commit` names the commit."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            listing = self.path.startswith("/api/models/")
            path = self.path.removeprefix("/api/models")[1:]
            repository, _, rest = path.partition("/tree/" if listing else "/resolve/")
            folder, name = repositories.get(repository), rest.partition("/")[2]
            if not folder or self.headers["Authorization"] != f"Bearer {token}":
                return self.answer(404, {"X-Error-Code": "RepoNotFound"})
            if listing:
                return self.list(folder)
            if not (folder / name).is_file():
                bare = name.endswith(".jinja")  # as a mirror answers
                return self.answer(404, {} if bare else {"X-Error-Code": "EntryNotFound"})
            data = (folder / name).read_bytes()
            headers = {"ETag": hashlib.sha256(data).hexdigest(), "Content-Length": len(data)}
            with suppress(FileNotFoundError):
                headers["X-Repo-Commit"] = (folder / ".commit").read_text()
            self.answer(200, headers)
            if self.command == "GET":
                sent.append(name)
                with suppress(ConnectionError):  # a client may want only a header
                    self.wfile.write(data)
            return None

        do_GET = do_HEAD

        def list(self, folder):
            paths = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
            files = [{"type": "file", "path": path, "size": 0, "oid": "0"} for path in paths]
            data = json.dumps(files).encode()
            self.answer(200, {"Content-Length": len(data)})
            self.wfile.write(data)

        def answer(self, status, headers):
            self.send_response(status)
            for name, value in ({"X-Repo-Commit": "c" * 40, "Content-Length": 0} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", sent
        finally:
            server.shutdown()
