"""OpenAI's routes."""

from datetime import UTC, datetime

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import ASGIApp

from pagefit.server.adapter import Adapter, Json
from pagefit.server.endpoint import Endpoint, Query
from pagefit.server.openai.chat import read_chat
from pagefit.server.openai.completions import read_completion
from pagefit.server.openai.tokens import detokenize, tokenize
from pagefit.server.openai.wire import error_body
from pagefit.server.service import Service


def add_openai_routes(app: FastAPI, service: Service) -> None:
    chat = Endpoint(Adapter(read_chat, error_body), service)
    posts: dict[str, ASGIApp] = {
        "/v1/chat/completions": chat,
        "/chat/completions": chat,  # as on mlx_lm.server
        "/v1/completions": Endpoint(Adapter(read_completion, error_body), service),
        "/tokenize": Query(tokenize, error_body, service.model),
        "/detokenize": Query(detokenize, error_body, service.model),
    }
    app.router.routes += [Route(path, post, methods=["POST"]) for path, post in posts.items()]

    def describe(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": service.model.loaded_at,
            "owned_by": "pagefit",
            "max_model_len": service.model.max_context,
            # What Anthropic's clients read.
            "type": "model",
            "display_name": name,
            "lifecycle": "active",
            "created_at": datetime.fromtimestamp(service.model.loaded_at, UTC).isoformat(),
        }

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [describe(name) for name in service.model.names]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> Json:
        return describe(service.model.resolve(name)) if name else await list_models()
