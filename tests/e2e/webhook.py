"""Takes what `--notify` posts."""

import http.server
import json
import queue
import ssl
import threading

from harness import TIMEOUT


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        hook.posts.put((self.path, self.headers, body))
        hook.may_answer.wait(TIMEOUT)
        self.send_response(hook.statuses.pop(0) if hook.statuses else 200)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def log_message(self, *_):
        pass


class Hook(http.server.ThreadingHTTPServer):
    """On loopback. Its next answers have `statuses`, and wait for `may_answer`."""

    def __init__(self, *certificate_and_key):
        super().__init__(("127.0.0.1", 0), _Handler)
        if certificate_and_key:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate_and_key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(certificate_and_key)}://127.0.0.1:{self.server_port}"
        self.posts = queue.Queue()
        self.statuses = []
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def next_post(self):
        """Its path, headers and body."""
        return self.posts.get(timeout=TIMEOUT)
