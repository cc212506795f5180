"""The HTTP of OpenAI's chat API, for `triga serve` and for agents' endpoints."""

import json
from http import HTTPStatus
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from triga import UserError

MOST_BYTES = 4 * 2**20
LAST_EVENT = "data: [DONE]\n\n"


def application(routes: list[Route]) -> Starlette:
    refusals = dict.fromkeys((HTTPException, UserError, ClientDisconnect), _refusal)
    return Starlette(routes=routes, exception_handlers=refusals)


async def read_json(request: Request) -> Any:
    too_large = HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a body has at most {MOST_BYTES} bytes.")
    if int(request.headers.get("Content-Length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BYTES:
            raise too_large
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"the body cannot be read as JSON: {error}") from None


def json_response(body: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(body), status, media_type="application/json")


def model_list(name: str) -> Response:
    return json_response({"object": "list", "data": [{"id": name, "object": "model"}]})


def event(chunk: dict[str, Any]) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


def _refusal(request: Request, error: Exception) -> Response:
    status, message = (error.status_code, error.detail) if isinstance(error, HTTPException) else (400, str(error))
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        message = "this serves POST /v1/chat/completions and GET /v1/models."
    return json_response({"error": {"message": message, "type": "invalid_request_error"}}, status)
