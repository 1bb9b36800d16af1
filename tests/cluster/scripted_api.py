"""Stands in for Kubernetes' API, where a test needs what a real one does not do on demand."""

import contextlib
import http.server
import json
import queue
import ssl
import subprocess
import threading
import urllib.parse


class ScriptedApi(http.server.ThreadingHTTPServer):
    """It has no Jobs and no events, and accepts whatever is made. The test plays its pods."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate(folder, "api"), folder / "api.key")
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        (folder / "token").write_text("first\n")
        self.pods, self.made, self.tokens = [], [], []
        # Each watch of pods: its version, its token, and a queue of events that None ends.
        self.watches = queue.SimpleQueue()
        self.streams = []
        # For each kind, the reasons with which it answers 409 before it makes one.
        self.refusals = {}

    @contextlib.contextmanager
    def serving(self):
        with self:
            threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()
                for events in self.streams:
                    events.put(None)

    def on_watch(self, kind, version, token, events):
        if kind == "pods":
            self.watches.put((version, token, events))

    def on_make(self, made):
        self.made.append(made)

    def on_delete(self, kind, name):
        pass


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        kind = url.path.rpartition("/")[2]
        if "watch" not in query:
            items = self.server.pods if kind == "pods" else []
            self.answer([{"metadata": {"resourceVersion": "10"}, "items": items}])
            return
        events = queue.SimpleQueue()
        self.server.streams.append(events)
        self.server.on_watch(kind, query["resourceVersion"], self.token, events)
        self.answer(iter(events.get, None))

    def do_POST(self):
        made = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if reasons := self.server.refusals.get(made["kind"]):
            self.answer([{"reason": reasons.pop(0), "message": "the quota has changed"}], 409)
            return
        self.server.on_make(made)
        self.answer([{"metadata": {"uid": "made"}}])

    def do_DELETE(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.on_delete(*self.path.split("/")[-2:])
        self.answer([{}])

    def log_message(self, *_):
        pass

    @property
    def token(self):
        return self.headers["Authorization"].removeprefix("Bearer ")

    def answer(self, values, code=200):
        self.server.tokens.append(self.token)
        self.send_response(code)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for value in values:
            line = json.dumps(value).encode() + b"\n"
            # An event may arrive in pieces.
            for piece in (line[:2], line[2:]):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")


def certificate(folder, name):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=api"
    more = f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
    subprocess.run([*request.split(), *more.split()], cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.crt"


def server_flags(shed, port, ca, token):
    """For a server outside any pod, which can then find no API but the test's own on `port`."""
    shed.env = {name: value for name, value in shed.env.items() if "KUBERNETES" not in name}
    return [
        "--executor=kubernetes",
        "--listen=127.0.0.1:0",
        "--kube-worker-image=worker",
        "--kube-claim=jobs",
        "--kube-namespace=test",
        f"--kube-api=https://127.0.0.1:{port}",
        f"--kube-ca={ca}",
        f"--kube-token={token}",
    ]
