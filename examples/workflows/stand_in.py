"""The services that the example workflows call. Usage: python3 stand_in.py [PORT]"""

import json
import sys
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

PAGE_SIZE = 2
POLLS_UNTIL_READY = 2
INVOICES = [
    {"id": "A-101", "email": "ada@example.com", "daysLate": 12},
    {"id": "A-102", "email": "ben@example.com", "daysLate": 2},
    {"id": "A-103", "email": "cho@example.com", "daysLate": 30},
]

polls: Counter[str] = Counter()
delivered: set[str] = set()


class Services(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        url = urlsplit(self.path)
        match url.path.split("/")[1:]:
            case ["health", "shop"]:
                self.reply(200, {"up": True})
            case ["health", _]:
                self.reply(503, {"up": False})
            case ["invoices", "overdue"]:
                page = int(parse_qs(url.query).get("page", ["1"])[0])
                end = page * PAGE_SIZE
                following = page + 1 if end < len(INVOICES) else None
                items = INVOICES[end - PAGE_SIZE : end]
                self.reply(200, {"items": items, "next": following})
            case ["exports", export]:
                polls[export] += 1
                state = "ready" if polls[export] >= POLLS_UNTIL_READY else "working"
                link = f"/files/{export}.csv"
                self.reply(200, {"id": export, "state": state, "link": link})
            case _:
                self.reply(404, {})

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", "0")))
        key = self.headers.get("Idempotency-Key", "")
        match self.path:
            case "/exports":
                self.reply(202, {"id": key[-8:], "state": "working"})
            case "/messages":
                # A call that was under way during a crash comes again with the same key.
                if key not in delivered:
                    delivered.add(key)
                    print("message:", json.loads(body), flush=True)
                self.reply(200, {"sent": True})
            case _:
                self.reply(404, {})

    def reply(self, status: int, content: object) -> None:
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 9100
    server = HTTPServer(("127.0.0.1", port), Services)
    print(f"listening on 127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
