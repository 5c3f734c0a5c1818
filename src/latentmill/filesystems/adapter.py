"""The HTTP adapter for Google's and Azure's clients."""

import io
from typing import Any

import requests

from latentmill.filesystems.bucket import CONNECTIONS


class _Adapter(requests.adapters.HTTPAdapter):
    def send(self, request: requests.PreparedRequest, *arguments: Any, **options: Any) -> requests.Response:
        """Send the body in pieces. A timeout covers one piece, and so ends a stalled upload but not a slow one."""
        if isinstance(body := request.body, bytes) and body:
            request.body = io.BytesIO(body)
        try:
            return super().send(request, *arguments, **options)
        finally:
            request.body = body  # for a redirect or a retry


def adapted(session: requests.Session) -> requests.Session:
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(pool_maxsize=CONNECTIONS))
    return session
