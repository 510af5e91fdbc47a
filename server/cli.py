"""`featurestore serve`."""

import os
import socket
import sys
from typing import Annotated

import typer

from featurestore.cli.common import StoreOption
from featurestore.errors import InputError
from featurestore.opening import local_location
from featurestore.utils.progress import say
from server.limits import Limits


def _listen(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda choice: choice[0] != socket.AF_INET)
        # With the protocol named, asyncio turns off Nagle's algorithm, which would add 40 ms to an answer.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {host}:{port} ({reason}). Choose another --host or --port."
        ) from None
    return listener


def _token(no_token: bool) -> str | None:
    token = os.environ.get("FEATURESTORE_TOKEN", "").strip()
    if token and no_token:
        raise InputError("FEATURESTORE_TOKEN is set and --no-token is given. Drop one of them.")
    if not (token.isascii() and token.isprintable()):
        raise InputError("FEATURESTORE_TOKEN must be printable ASCII to travel in a header. Choose another.")
    return token or None


def serve(
    host: Annotated[
        str, typer.Option(help="Any address but loopback needs $FEATURESTORE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    no_token: Annotated[
        bool, typer.Option("--no-token", help="Let anyone who can reach the address read the store.")
    ] = False,
    with_model: Annotated[
        bool,
        typer.Option(
            "--with-model", help="Also score text with saved probes, and serve the OpenAI API. Needs torch."
        ),
    ] = False,
    stop_on_flag: Annotated[
        bool, typer.Option("--stop-on-flag", help="End a flagged reply, and withhold what raised the flag.")
    ] = False,
    max_rows: Annotated[
        int, typer.Option(min=1, help="The largest slice of a probe query.")
    ] = Limits.slice_rows,
    store: StoreOption = None,
) -> None:
    """Serve the store: an HTTP API, and an explorer for the browser."""
    from server.web.guards import is_loopback

    if stop_on_flag and not with_model:
        raise InputError("--stop-on-flag stops a model's replies. Add --with-model, or leave it out.")
    token = _token(no_token)
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        loopback = is_loopback(address)
        if not (loopback or token or no_token):
            raise InputError(
                f"Other machines could read the store at {host}. Set FEATURESTORE_TOKEN to a secret that "
                "clients must send, or pass --no-token to go without."
            )
        import uvicorn

        from server.app import create_app

        app = create_app(
            local_location(store),
            token=token,
            loopback=loopback,
            with_model=with_model,
            stop_on_flag=stop_on_flag,
            limits=Limits(slice_rows=max_rows),
        )
        listener.listen(2048)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        say(f"Serving at {url} {'with' if token else 'without'} a token. The API is described at {url}/docs.")
        if with_model:
            say(f"OpenAI clients take the base URL {url}/v1.")
        sys.setswitchinterval(0.001)  # a quick request waits for the GIL several times behind a fit
        config = uvicorn.Config(
            app,
            log_level="warning",
            server_header=False,
            ws="none",
            http="h11",
            h11_max_incomplete_event_size=1_000_000,  # so that a long URL reaches the guard that explains it
            timeout_keep_alive=30,
            timeout_graceful_shutdown=2,
        )
        uvicorn.Server(config).run([listener])
