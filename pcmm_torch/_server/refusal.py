"""A request that the server will not answer, as an exception and as a reply."""

from fastapi import HTTPException
from fastapi.responses import JSONResponse

RETRY_SECONDS = 1
GONE = 499
"""By custom, the status of a request whose client left. Only the log and the metrics see it."""


class Refusal(HTTPException):
    """An HTTP status with its reason. One that may pass by itself says when to try again.

    A `reason` that quotes the path or the body needs other words to be `logged` in its place.
    """

    def __init__(self, status: int, reason: str, logged: str | None = None) -> None:
        self.logged = logged or reason
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            405: {"Allow": "POST"},
            408: {"Retry-After": str(RETRY_SECONDS)},
            503: {"Retry-After": str(RETRY_SECONDS)},
        }
        super().__init__(status, reason, headers.get(status))

    def response(self) -> JSONResponse:
        return JSONResponse({"detail": self.detail}, self.status_code, self.headers)
