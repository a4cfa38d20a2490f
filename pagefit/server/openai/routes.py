"""OpenAI's routes."""

from fastapi import FastAPI
from starlette.routing import Route

from pagefit.server.adapter import Adapter, Json
from pagefit.server.endpoint import Endpoint
from pagefit.server.openai.chat import read_chat
from pagefit.server.openai.completions import read_completion
from pagefit.server.openai.wire import error_body
from pagefit.server.service import Service


def add_openai_routes(app: FastAPI, service: Service) -> None:
    for path, read in (("/v1/chat/completions", read_chat), ("/v1/completions", read_completion)):
        app.router.routes.append(
            Route(path, Endpoint(Adapter(read, error_body), service), methods=["POST"])
        )

    def describe(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": service.model.loaded_at,
            "owned_by": "pagefit",
            "max_model_len": service.model.max_context,
        }

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [describe(name) for name in service.model.names]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return describe(service.model.resolve(name)) if name else await list_models()
