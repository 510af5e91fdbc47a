"""Requests to a server: their formats, the token, retries, and its errors as the exceptions they were."""

import os
import random
import re
import time
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from featurestore import errors
from featurestore.errors import FeatureStoreError, InputError, LimitError, NotFoundError
from featurestore.utils.progress import say

ARROW = "application/vnd.apache.arrow.stream"
BATCH_BYTES = 32 << 20  # states that a server reads at a time


def parse_places(text: str, n_rows: int) -> NDArray[np.int64]:
    """Places such as `0-255,300`, in a selection of `n_rows`."""
    runs = []
    for piece in text.split(","):
        match = re.fullmatch(r"([0-9]{1,15})(?:-([0-9]{1,15}))?", piece.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < n_rows:
            raise InputError(
                f"rows: {piece!r:.60} is not a place, or a rising range of places, among {n_rows} rows. "
                "Count from 0, and write them like 0-255,300."
            )
        runs.append((int(match[1]), int(match[2] or match[1]) + 1))
    if sum(stop - start for start, stop in runs) > n_rows:
        raise InputError(f"rows: that is more than the selection's {n_rows} rows. Name each row once.")
    return np.concatenate([np.arange(start, stop) for start, stop in runs])


TRUNCATED = "X-Truncated"
_PATIENCE_SECONDS = 600
_TIMEOUT = httpx.Timeout(300, connect=10)
_RETRIES = 2  # of a connection that broke, as an idle one may at any time


def exception_of(problem: dict[str, Any]) -> FeatureStoreError:
    kind = getattr(errors, str(problem["error"]), None)
    known = isinstance(kind, type) and issubclass(kind, FeatureStoreError)
    return (kind if kind and known else FeatureStoreError)(problem["detail"])


class Connection:
    def __init__(self, location: str, token: str | None) -> None:
        token = (token or os.environ.get("FEATURESTORE_TOKEN") or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError(
                "A token is printable ASCII, and this one is not. Check that it was copied whole."
            )
        self.location = location
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._clients: dict[int, httpx.Client] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_clients": {}}

    def _client(self) -> httpx.Client:
        """One for each process: forked workers that shared a socket would read each other's answers."""
        if os.getpid() not in self._clients:
            url = httpx.URL(self.location)
            direct = url.host in ("localhost", "127.0.0.1", "::1")  # a proxy's own loopback is not ours
            self._clients[os.getpid()] = httpx.Client(
                base_url=url,
                headers=self._headers,
                timeout=_TIMEOUT,
                trust_env=not direct,
                verify=url.scheme == "https",  # loading certificates is slow, and plain HTTP has none
            )
        return self._clients[os.getpid()]

    def request(self, method: str, path: str, body: Any = None, **parameters: Any) -> httpx.Response:
        given = {name: value for name, value in parameters.items() if value is not None}
        began, told = time.monotonic(), False
        while (response := self._send(method, path, body, given)).status_code in (429, 503):
            waited = time.monotonic() - began
            if waited > _PATIENCE_SECONDS:
                raise LimitError(f"{self.location} has been busy for {waited:.0f} s. Try again later.")
            if waited > 5 and not told:
                told = True
                say(f"{self.location} is busy. Waiting for a turn.")
            after = response.headers.get("retry-after", "")
            time.sleep(min(int(after) if after.isdecimal() else 1, 30) * random.uniform(1, 1.5))
        if response.is_success:
            return response
        try:
            error = exception_of(response.json())
        except (ValueError, KeyError, TypeError):
            error = self.not_a_server(f"HTTP {response.status_code}")
        raise error

    def table(self, path: str, **parameters: Any) -> Any:
        """A whole Arrow table. One that the server cut short is an error."""
        import pyarrow as pa

        response = self.request("GET", path, format="arrow", **parameters)
        if TRUNCATED in response.headers:
            raise LimitError(response.headers[TRUNCATED])
        return pa.ipc.open_stream(response.content).read_all()

    def not_a_server(self, answer: str) -> FeatureStoreError:
        return NotFoundError(
            f"{self.location} did not answer as a feature store does ({answer}). "
            "Check the address that `featurestore serve` printed."
        )

    def _send(self, method: str, path: str, body: Any, parameters: dict[str, Any]) -> httpx.Response:
        attempt = 0
        while True:
            try:
                return self._client().request(method, path, params=parameters, json=body)
            except httpx.InvalidURL as error:
                if "too long" in str(error):
                    raise LimitError("The request is too long for a URL. Shorten it.") from None
                raise InputError(
                    f"{self.location} is not an address ({error}). Write http://host:port."
                ) from None
            except UnicodeError as error:
                raise InputError(f"The request is not valid text ({error}). Retype it.") from None
            except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
                raise NotFoundError(
                    f"No server answers at {self.location} ({error}). Check the address, and that "
                    "`featurestore serve` is running there."
                ) from None
            except httpx.RequestError as error:
                attempt += 1
                if attempt > _RETRIES or isinstance(error, httpx.TimeoutException):
                    raise FeatureStoreError(
                        f"The connection to {self.location} broke ({error}). Try again, and see the server's log."
                    ) from None
