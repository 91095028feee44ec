"""A stand-in for a gateway in front of a real Conductor, which has no login or faults of its own."""

import httpx

from harness.conductor import Conductor
from harness.receiver import Receiver, Reply, Request


class Gateway(Receiver):
    """Forwards every request, after a login if it has a `secret`. Use `on` to treat some paths otherwise."""

    def __init__(self, conductor: Conductor, secret: str = "") -> None:
        super().__init__()
        self._conductor, self._secret = conductor, secret
        self.token = "token-1"  # change it to expire the one given out
        self.on("", self.forward)
        self.on("/api/token", self._log_in)

    def forward(self, request: Request) -> Reply:
        if self._secret and request.headers.get("x-authorization") != self.token:
            return Reply(401, {"message": "the token has expired", "error": "EXPIRED_TOKEN"})
        url = httpx.URL(self._conductor.url + request.path, params=request.query)
        headers = {"Content-Type": "application/json"}
        reply = self._conductor.http.request(request.method, url, content=request.body, headers=headers)
        return Reply(reply.status_code, reply.content)

    def _log_in(self, request: Request) -> Reply:
        if request.json == {"keyId": "key", "keySecret": self._secret}:
            return Reply(body={"token": self.token})
        return Reply(401, {"message": f"no such key: {request.json}"})
