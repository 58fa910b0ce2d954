"""What a browser is served: the page at /, and the reference at /docs."""

from functools import cache
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline

from gaussnode.api import openapi

PAGE = Path(__file__).with_name("page")
_PAGE_POLICY = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"


def site_with_pages(**options: Any) -> FastAPI:
    site: FastAPI = FastAPIOffline(
        title="gaussnode",
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},
        **options,
    )
    site.openapi = cache(openapi.document)  # type: ignore[method-assign]
    site.mount("/page", StaticFiles(directory=PAGE))
    site.get("/")(lambda: FileResponse(PAGE / "index.html", headers={"Content-Security-Policy": _PAGE_POLICY}))
    return site
