"""A web server in front of a PACS, as hospitals have. It records requests, and can be made to misbehave."""

import http.client
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Gateway:
    """``tamper`` is given each request's path and the PACS's status, headers and body, and may change them.

    If it gives None, the connection is dropped.
    """

    def __init__(self, port, tls=None):
        self.requests, self.credentials, self.tamper = [], set(), lambda path, *answer: answer
        gateway = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def do_GET(self):
                gateway.requests.append((self.command, self.path))
                gateway.credentials.add(self.headers["Authorization"])
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                onward = http.client.HTTPConnection("127.0.0.1", port)
                onward.request(self.command, self.path, body, dict(self.headers))
                reply = onward.getresponse()
                headers = {"Content-Type": reply.headers.get("Content-Type", "text/plain")}
                answer = gateway.tamper(self.path, reply.status, headers, reply.read())
                onward.close()
                self.close_connection = answer is None
                with suppress(OSError):
                    if answer:
                        self.send_response(answer[0])
                        for name, value in {"Content-Length": len(answer[2]), **answer[1]}.items():
                            self.send_header(name, value)
                        self.end_headers()
                        self.wfile.write(answer[2])

            do_POST = do_GET

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self._server.server_port}/dicom-web"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def fetched(self):
        """What has been retrieved since the last call: the last UID of each path."""
        requests, self.requests = self.requests, []
        return sorted(
            path.rpartition("/")[2] for method, path in requests if method == "GET" and "?" not in path
        )
