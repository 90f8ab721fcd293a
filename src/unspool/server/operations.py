"""The routes for whoever runs the server: liveness, readiness and metrics."""

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST

from unspool.server.generation.routes import Exchange, Routes
from unspool.server.http.errors import Json

routes = Routes()


@routes("GET", "/health", "/v1/health")
async def health(exchange: Exchange) -> Response:
    """Liveness: it answers from the moment the server listens, and fails only if an engine has stopped."""
    pool = exchange.catalog.pool
    for model in pool.loaded_models():
        if not model.client.engine.is_open and model in pool.loaded_models():  # and was not just unloaded
            model.client.engine.check_open()
    return Json({"status": "ok"})


@routes("GET", "/ready")
async def ready(exchange: Exchange) -> Response:
    """Readiness: 503 until the first model has loaded, and while none that was named can be."""
    if not exchange.catalog.started.done():
        return Json({"status": "loading"}, 503)
    if all(one.has_failed for one in exchange.catalog.pool.models if one.is_named and one.kind == "model"):
        return Json({"status": "failed"}, 503)
    return await health(exchange)


@routes("GET", "/metrics")
def metrics(exchange: Exchange) -> Response:
    """For Prometheus."""
    return Response(exchange.service.metrics.text(exchange.catalog.pool.models), media_type=CONTENT_TYPE_LATEST)
