"""A Hugging Face hub on loopback, with one repository. Large files redirect to a second server, as on the real one."""

import contextlib
import hashlib
import http.server
import json
import threading
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPOSITORY = "acme/pocket"
PAGE_SIZE = 5


def git_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def is_large(path):
    return path.endswith((".safetensors", ".gguf"))


def blob_name(path, data):
    return hashlib.sha256(data).hexdigest() if is_large(path) else git_id(data)


def entry(path, data):
    listed = {"type": "file", "path": path, "size": len(data), "oid": git_id(b"pointer" if is_large(path) else data)}
    if is_large(path):
        listed["lfs"] = {"oid": blob_name(path, data), "size": len(data), "pointerSize": 133}
    return listed


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server.hub
        url = urlsplit(self.path)
        hub.requests.append((self.server is hub.store, self.headers["Authorization"]))
        if self.server is hub.store:
            return self.send_file(*unquote(url.path[1:]).split("/", 1))
        if hub.limits:
            return self.answer(429, hub.limits.pop(0))
        if hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        organisation, name, route, revision, *rest = map(unquote, url.path.removeprefix("/api/models")[1:].split("/"))
        if f"{organisation}/{name}" != REPOSITORY:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if route == "revision":
            return self.answer(200, {}, json.dumps({"id": REPOSITORY, "sha": commit}).encode())
        if route == "tree":
            return self.send_page(commit, int(parse_qs(url.query).get("cursor", [0])[0]))
        path = "/".join(rest)
        if not is_large(path):
            return self.send_file(commit, path)
        data = hub.commits[commit][path]
        linked = {"X-Linked-Etag": f'"{blob_name(path, data)}"', "X-Linked-Size": len(data), "X-Repo-Commit": commit}
        return self.answer(302, {"Location": f"{hub.store_url}/{commit}/{quote(path)}", **linked})

    do_HEAD = do_GET

    def answer(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            with contextlib.suppress(OSError):
                self.wfile.write(body)

    def send_page(self, commit, start):
        hub = self.server.hub
        entries = [{"type": "directory", "path": "dspark", "oid": "0" * 40, "size": 0}]
        entries += [entry(*file) | hub.lies.get(file[0], {}) for file in hub.commits[commit].items()]
        link = f"{hub.link_url}/api/models/{REPOSITORY}/tree/{commit}?recursive=true&cursor={start + PAGE_SIZE}"
        headers = {"Link": f'<{link}>; rel="next"'} if start + PAGE_SIZE < len(entries) else {}
        self.answer(200, headers, json.dumps(entries[start : start + PAGE_SIZE]).encode())

    def send_file(self, commit, path):
        hub = self.server.hub
        data = hub.commits[commit][path]
        headers = {"ETag": f'"{blob_name(path, data)}"', "X-Repo-Commit": commit}
        if self.command == "HEAD":
            return self.answer(200, headers, data)
        start = int((self.headers["Range"] or "bytes=0-").removeprefix("bytes=").partition("-")[0])
        hub.downloads.append((path, start))
        fault = hub.faults[path].pop(0) if hub.faults.get(path) else None
        if isinstance(fault, int):
            return self.answer(fault, {"Retry-After": 0}, b"not the file")
        if fault == "no ranges":
            start = 0
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        status, body = 206 if start else 200, data[start:]
        if fault not in ("cut", "held"):
            return self.answer(status, headers, {"wrong": body[::-1], "long": body + b"more"}.get(fault, body))
        self.answer(status, headers, body[: len(body) // 2], len(body))
        if fault == "held":
            hub.released.wait()
            with contextlib.suppress(OSError):
                self.wfile.write(body[len(body) // 2 :])
        return None

    def log_message(self, *_):
        pass


class FakeHub:
    """`faults[path]` spoils that file's next downloads, and `lies[path]` its entry in the listing."""

    def __init__(self):
        self.commits, self.refs, self.faults, self.lies = {}, {}, {}, {}
        self.token = None
        self.limits = []  # the headers of the next answers, which are 429s
        self.requests = []  # (whether to the store, Authorization)
        self.downloads = []  # (path, first byte)
        self.released = threading.Event()
        self.front, self.store = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2))
        self.url = self.link_url = f"http://127.0.0.1:{self.front.server_port}"
        self.store_url = f"http://localhost:{self.store.server_port}"

    def __enter__(self):
        for server in (self.front, self.store):
            server.hub = self
            server.socket.listen(64)
            threading.Thread(target=server.serve_forever, args=[0.005]).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        for server in (self.front, self.store):
            server.shutdown()
            server.server_close()

    def publish(self, files, ref="main"):
        commit = git_id(b"commit %d" % len(self.commits))
        self.commits[commit], self.refs[ref] = files, commit
        return commit
