"""The explorer and the API's reference page. Neither loads anything from another host."""

from __future__ import annotations

import gzip
import subprocess
import sys
import threading
from importlib.resources import files
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from featurestore.utils.hashing import digest
from featurestore.utils.version import versions
from server.routes.service import Service

_STATIC = Path(__file__).parent.parent / "static"
# In another process: the bundler holds the GIL for seconds, and keeps its memory.
_BUNDLE = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"


def add_to(app: FastAPI, service: Service) -> None:
    key, lock = digest("vega", versions("vl-convert-python")), threading.Lock()

    def bundle() -> bytes:
        with lock:
            if (packed := service.cache.get(key)) is None:
                made = subprocess.run([sys.executable, "-P", "-c", _BUNDLE], capture_output=True, check=True)
                service.cache.put(key, packed := gzip.compress(made.stdout))
            return packed

    @app.get("/", include_in_schema=False)
    async def explorer() -> Response:
        return FileResponse(_STATIC / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return FileResponse(_STATIC / "docs.html")

    @app.get("/static/vega.js", include_in_schema=False)
    async def vega(request: Request) -> Response:
        headers = {"ETag": f'"{key}"', "Vary": "Accept-Encoding"}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        packed = await service.reads.run(bundle)
        if "gzip" in request.headers.get("accept-encoding", ""):
            return Response(packed, 200, {**headers, "Content-Encoding": "gzip"}, "text/javascript")
        return Response(gzip.decompress(packed), 200, headers, "text/javascript")

    app.mount("/static/swagger", StaticFiles(directory=str(files("fastapi_offline") / "static")))
    app.mount("/static", StaticFiles(directory=_STATIC))
