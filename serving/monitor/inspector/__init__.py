"""The inspector's static files. All data comes from the `/monitor` routes, which need the key.

`app.js` shows one of `pages/`, which are made of `parts/` and `plots/`. They run in the browser.
"""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter
from starlette.responses import FileResponse, RedirectResponse, Response

HERE = Path(__file__).parent
PLOTLY = Path(str(files("plotly")), "package_data", "plotly.min.js")
FILES = {f"/monitor/static/{file.relative_to(HERE)}": file for file in HERE.rglob("*.[cj]*s")}
FILES |= {"/monitor/": HERE / "index.html", f"/monitor/static/{PLOTLY.name}": PLOTLY}
PAGES = {*FILES, "/monitor"}
HEADERS = {
    # Plotly styles its plots inline, and draws a heat map into an image.
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "max-age=300",
}


def inspector_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, file in FILES.items():
        router.add_api_route(path, _sending(file))
    router.add_api_route("/monitor", lambda: RedirectResponse("monitor/"))
    return router


def _sending(file: Path) -> Callable[[], Response]:
    return lambda: FileResponse(file, headers=HEADERS)
