"""What a browser is served: the page at /, and the reference at /docs."""

from functools import cache
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from gaussnode.api import openapi

PAGE = Path(__file__).with_name("page")
# A browser would otherwise keep some of the page's files across an upgrade, and mix them with new ones.
_ALWAYS_ASK = {"Cache-Control": "no-cache"}
_PAGE_POLICY = {"Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"}


class _PageFiles(StaticFiles):
    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers.update(_ALWAYS_ASK)
        return response


def site_with_pages(**options: Any) -> FastAPI:
    # It serves the files of Swagger UI, which reference.html loads.
    site: FastAPI = FastAPIOffline(title="gaussnode", docs_url=None, redoc_url=None, redirect_slashes=False, **options)
    site.openapi = cache(openapi.document)  # type: ignore[method-assign]
    site.mount("/page", _PageFiles(directory=PAGE))
    site.get("/")(lambda: FileResponse(PAGE / "index.html", headers=_PAGE_POLICY | _ALWAYS_ASK))
    site.get("/docs")(lambda: FileResponse(PAGE / "reference.html", headers=_ALWAYS_ASK))
    return site
