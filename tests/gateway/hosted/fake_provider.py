"""A loopback server that implements each provider's wire format, per its documentation or SDK."""

import asyncio
import json
from dataclasses import dataclass, field

from aiohttp import web
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.gateway import DONE_EVENT, begin_stream, encode_event

API_KEY = "sk-Zq81vTmW4pLx93HcRb72"  # also the access token that the fake /token route issues
PROMPT_TOKENS, COMPLETION_TOKENS = 11, 5
USAGE = {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16}
VERTEX_PATH = "/v1/projects/acme/locations/europe-west1"


@dataclass
class ResponseScript:
    """A scripted response. `outcome` follows `text_chunks`: finish, error, eof or hang."""

    text_chunks: tuple[str, ...] = ("Grüß ", "dich\n", "世界")
    is_truncated: bool = False
    outcome: str = "finish"
    status: int = 200
    message: str = "something went wrong"
    headers: dict = field(default_factory=dict)


class OpenAIFormat:
    path = "/v1/chat/completions"
    base_path = "/v1"
    auth_header = "Authorization", f"Bearer {API_KEY}"
    content_type = "text/event-stream"

    def is_streaming(self, body):
        return body.get("stream")

    def build_error(self, status, message):
        return {"error": {"message": message, "type": "error", "param": None, "code": None}}

    def encode_error_event(self, message):
        return encode_event(self.build_error(500, message))

    def build_full_response(self, script):
        message = {"role": "assistant", "content": "".join(script.text_chunks) or None}
        choice = {"index": 0, "message": message, "finish_reason": self.get_finish_reason(script)}
        return {"object": "chat.completion", "choices": [choice], "usage": USAGE}

    def encode_content_events(self, script):
        return [self.encode_chunk({"role": "assistant"})] + [
            self.encode_chunk({"content": text}) for text in script.text_chunks
        ]

    def encode_final_events(self, script, body):
        include_usage = body.get("stream_options", {}).get("include_usage")
        usage = [encode_event({"choices": [], "usage": USAGE})] if include_usage else []
        return [self.encode_chunk({}, self.get_finish_reason(script)), *usage, DONE_EVENT]

    def get_finish_reason(self, script):
        return "length" if script.is_truncated else "stop"

    def encode_chunk(self, delta, reason=None, **overrides):
        return encode_event(
            {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}], **overrides}
        )


class MistralFormat(OpenAIFormat):
    base_path = ""

    def build_error(self, status, message):
        return {"object": "error", "message": message, "type": "error", "code": "3505"}

    def encode_error_event(self, message):
        return self.encode_chunk({"content": ""}, "error")

    def encode_final_events(self, script, body):
        assert "stream_options" not in body
        return [
            self.encode_chunk({"content": ""}, self.get_finish_reason(script), usage=USAGE),
            DONE_EVENT,
        ]

    def get_finish_reason(self, script):
        return "model_length" if script.is_truncated else "stop"


class GeminiFormat(OpenAIFormat):
    path = "/v1beta/openai/chat/completions"
    base_path = ""

    def build_error(self, status, message):
        return [{"error": {"code": status, "message": message, "status": "UNKNOWN"}}]

    def encode_final_events(self, script, body):
        usage = USAGE | {"completion_tokens": 2}  # the remainder are thinking tokens
        return [
            self.encode_chunk({"role": "assistant"}, self.get_finish_reason(script), usage=usage),
            DONE_EVENT,
        ]


class VertexFormat(GeminiFormat):
    path = f"{VERTEX_PATH}/endpoints/openapi/chat/completions"


class NvidiaFormat(OpenAIFormat):
    def build_error(self, status, message):
        return {"status": status, "title": "Error", "detail": message}

    def encode_error_event(self, message):
        return encode_event({"error": message})


class CohereFormat(OpenAIFormat):
    path = "/compatibility/v1/chat/completions"
    base_path = ""

    def build_error(self, status, message):
        return {"id": "7d1c", "message": message}

    def encode_error_event(self, message):
        return encode_event({"error": {"message": message}})


class AnthropicFormat:
    path = "/v1/messages"
    base_path = ""
    auth_header = OpenAIFormat.auth_header
    content_type = "text/event-stream"

    def is_streaming(self, body):
        assert body["max_tokens"] > 0
        return body["stream"]

    def build_error(self, status, message):
        return {"type": "error", "error": {"type": "api_error", "message": message}}

    def encode_error_event(self, message):
        return self.encode_typed_event("error", error={"type": "api_error", "message": message})

    def encode_content_events(self, script):
        usage = {"input_tokens": 3, "cache_read_input_tokens": 8, "output_tokens": 1}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "usage": usage}
        events = [
            self.encode_typed_event("message_start", message=message),
            self.encode_typed_event("ping"),
        ]
        deltas = [{"type": "text_delta", "text": text} for text in script.text_chunks]
        return events + (
            self.encode_block(0, {"type": "text", "text": ""}, *deltas) if deltas else []
        )

    def encode_final_events(self, script, body, reason="end_turn"):
        delta = {"stop_reason": "max_tokens" if script.is_truncated else reason}
        usage = {"output_tokens": COMPLETION_TOKENS}
        return [
            self.encode_typed_event("message_delta", delta=delta, usage=usage),
            self.encode_typed_event("message_stop"),
        ]

    def encode_block(self, index, content_block, *deltas):
        return [
            self.encode_typed_event(
                "content_block_start", index=index, content_block=content_block
            ),
            *(
                self.encode_typed_event("content_block_delta", index=index, delta=delta)
                for delta in deltas
            ),
            self.encode_typed_event("content_block_stop", index=index),
        ]

    def encode_typed_event(self, event_type, **fields):
        return f"event: {event_type}\n".encode() + encode_event({"type": event_type, **fields})


class AnthropicVertexFormat(AnthropicFormat):
    path = f"{VERTEX_PATH}/publishers/anthropic/models/theirs:streamRawPredict"


class YandexFormat:
    path = base_path = "/foundationModels/v1/completion"
    auth_header = "Authorization", f"Api-Key {API_KEY}"
    content_type = "application/json"

    def is_streaming(self, body):
        return body["completionOptions"]["stream"]

    def build_error(self, status, message):
        return {"error": {"grpcCode": 13, "httpCode": status, "message": message, "details": []}}

    def encode_error_event(self, message):
        return json.dumps(self.build_error(500, message)).encode() + b"\n"

    def encode_content_events(self, script):
        text_chunks = script.text_chunks
        return [
            self.encode_line("".join(text_chunks[: index + 1]), "PARTIAL")
            for index in range(len(text_chunks))
        ]

    def encode_final_events(self, script, body):
        status = "TRUNCATED_FINAL" if script.is_truncated else "FINAL"
        return [self.encode_line("".join(script.text_chunks), status)]

    def encode_line(self, text, status):
        message = {"role": "assistant", "text": text}
        result = {
            "alternatives": [{"message": message, "status": f"ALTERNATIVE_STATUS_{status}"}],
            "usage": {"inputTextTokens": "11", "completionTokens": "5", "totalTokens": "16"},
        }
        return json.dumps({"result": result}).encode() + b"\n"


FORMATS = {
    "openai": OpenAIFormat(),
    "openai_no_stream": OpenAIFormat(),
    "openai_o1": OpenAIFormat(),
    "anthropic": AnthropicFormat(),
    "anthropic_message": AnthropicFormat(),
    "anthropic_message_vertex": AnthropicVertexFormat(),
    "gemini": GeminiFormat(),
    "gemini_no_stream": GeminiFormat(),
    "vertex": VertexFormat(),
    "mistral": MistralFormat(),
    "nvidia": NvidiaFormat(),
    "cohere": CohereFormat(),
    "reka": OpenAIFormat(),
    "yandexgpt": YandexFormat(),
}
NON_STREAMING_API_TYPES = ("openai_no_stream", "openai_o1", "gemini_no_stream")
STREAMING_API_TYPES = [api_type for api_type in FORMATS if api_type not in NON_STREAMING_API_TYPES]


class FakeProvider:
    """Sends `script` in `format`, or else `raw_response`: a response or a list of events."""

    def __init__(self):
        self.reset()

    def reset(self, api_type="openai", **script):
        self.format, self.script, self.raw_response = (
            FORMATS[api_type],
            ResponseScript(**script),
            None,
        )
        self.validate = lambda body: None  # returns the `error` object of a 400, if any
        self.requests, self.bodies, self.in_flight_bodies, self.token_request_count = [], [], [], 0

    async def __aenter__(self):
        server = web.Server(self._handle_request, handler_cancellation=True)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def build_entry(self, api_type, **overrides):
        entry = {"api_type": api_type, "model_name": "theirs", "api_key": API_KEY}
        entry |= {"project_id": "acme", "location": "europe-west1", "folder_id": "b1g"}
        return entry | {"api_base": self.url + FORMATS[api_type].base_path} | overrides

    def create_service_account(self):
        """Return the JSON key of a Google service account whose token_uri is this server."""
        pem = rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {"type": "service_account", "client_email": "gateway@acme.invalid"}
        return json.dumps(account | {"private_key": pem.decode(), "token_uri": f"{self.url}/token"})

    async def _handle_request(self, request):
        if request.path == "/token":
            assert (await request.post())["assertion"]
            self.token_request_count += 1
            return web.json_response({"access_token": API_KEY, "expires_in": 3600})
        self.requests.append(request)
        self.bodies.append(body := json.loads(await request.content.read()))
        (in_flight_bodies := self.in_flight_bodies).append(body)  # reset() rebinds it
        try:
            return await self._respond(request, body)
        finally:
            in_flight_bodies.pop()

    async def _respond(self, request, body):
        api_format, script = self.format, self.script
        if error := self.validate(body):
            return web.json_response({"error": error}, status=400)
        if self.raw_response is not None:
            is_stream = isinstance(self.raw_response, list)
            headers = {"Content-Type": api_format.content_type}
            return (
                await begin_stream(request, *self.raw_response, headers=headers)
                if is_stream
                else self.raw_response
            )
        if request.path != api_format.path:
            return web.json_response(api_format.build_error(404, f"no {request.path}"), status=404)
        if request.headers.get(api_format.auth_header[0]) != api_format.auth_header[1]:
            return web.json_response(api_format.build_error(401, "invalid API key"), status=401)
        if script.status != 200:
            error = api_format.build_error(script.status, script.message)
            return web.json_response(error, status=script.status, headers=script.headers)
        if api_format.is_streaming(body):
            return await self._stream_response(request, body)
        if script.outcome == "hang":
            await asyncio.Event().wait()
        return web.json_response(api_format.build_full_response(script))

    async def _stream_response(self, request, body):
        api_format, script = self.format, self.script
        events = api_format.encode_content_events(script)
        if script.outcome == "finish":
            events += api_format.encode_final_events(script, body)
        elif script.outcome == "error":
            events.append(api_format.encode_error_event(script.message))
        response = await begin_stream(
            request, *events, headers={"Content-Type": api_format.content_type}
        )
        if script.outcome == "hang":
            await asyncio.Event().wait()
        return response

    def abort_connection(self):
        """Abort the connection of the latest request."""
        self.requests[-1].transport.abort()
