"""Images, on SmolVLM."""

import base64
import http.server
import io
import threading

import pytest
from PIL import Image

from tests.support.protocol_clients import (
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    parse_result,
    summarize_result,
)
from tests.support.servers import (
    build_user_messages,
    download_model,
    read_sse_events,
    start_runtime,
)


def create_png(colour):
    file = io.BytesIO()
    Image.new("RGB", (40, 30), colour).save(file, "PNG")
    return file.getvalue()


def build_data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def build_image_messages(url):
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "What colour is this? Answer in one word."},
    ]
    return build_user_messages(parts)


def post_image_chat(server, url):
    return server.post_chat(messages=build_image_messages(url), max_tokens=4)


@pytest.fixture(scope="module")
def server():
    directory = download_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    one_tile = ["--", "--mm-processor-kwargs", '{"do_image_splitting": false}']
    with start_runtime(directory, *one_tile, ALLOWED_IMAGE_HOSTS="127.0.0.1") as server:
        yield server


@pytest.fixture
def image_server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.requested_paths.append(self.path)
            self.send_response(302 if self.path == "/moved" else 200)
            self.send_header("Location", "/red.png")
            self.end_headers()
            self.wfile.write(create_png("red"))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.requested_paths = []
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield http_server
        http_server.shutdown()


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_completion_describes_input_image(server, colour):
    response = post_image_chat(server, build_data_url(create_png(colour))).json()
    assert colour in response["choices"][0]["message"]["content"].lower()
    assert response["usage"]["prompt_tokens"] > 64  # the image alone has 64 tokens


def test_image_cache_is_isolated_by_cache_salt_and_content(server):
    cached_counts = []
    for colour, salt in [("red", "a"), ("red", "b"), ("red", "a"), ("blue", "a")]:
        messages = build_image_messages(build_data_url(create_png(colour)))
        messages[0]["content"].append({"type": "text", "text": " Look closely." * 16})
        cached_counts.append(server.count_cached_tokens("", "", messages=messages, cache_salt=salt))
    first, other_salt, repeated, other_image = cached_counts
    assert first == other_salt == 0
    assert other_image < 64 < repeated


def test_image_fetch_uses_only_allowed_hosts_and_ignores_redirects(server, image_server):
    port = image_server.server_port
    fetched = post_image_chat(server, f"http://127.0.0.1:{port}/red.png").json()
    assert (
        fetched["choices"]
        == post_image_chat(server, build_data_url(create_png("red"))).json()["choices"]
    )
    assert (
        "302"
        in post_image_chat(server, f"http://127.0.0.1:{port}/moved").json()["error"]["message"]
    )
    for url in (f"http://localhost:{port}/a", f"http://127.0.0.1@localhost:{port}/a", "file:///a"):
        assert "ALLOWED_IMAGE_HOSTS" in post_image_chat(server, url).json()["error"]["message"]
    assert image_server.requested_paths == ["/red.png", "/moved"]


@pytest.mark.parametrize(
    "url", [build_data_url(b"text"), build_data_url(create_png("red")[:60]), "data:image/png,raw"]
)
def test_invalid_image_is_rejected(server, url):
    response = post_image_chat(server, url)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "messages")
    assert server.post_chat("No image, and <image> is only text.").ok


def test_playground_reports_image_support_and_forwards_images(server):
    [playground_model] = server.get("/playground/models").json()["models"]
    assert playground_model["takes_images"]
    body = {
        "messages": build_image_messages(build_data_url(create_png("red"))),
        "max_tokens": 4,
        "temperature": 0,
    }
    response = read_sse_events(server.post("/playground/chat", body))
    assert "red" in "".join(event.get("text", "") for event in response).lower()


@pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH])
def test_translated_route_shows_image_to_model(server, path):
    url, question = build_data_url(create_png("red")), "What colour is this? Answer in one word."
    if path == RESPONSES_PATH:
        parts = [
            {"type": "input_image", "image_url": url},
            {"type": "input_text", "text": question},
        ]
        content = build_user_messages(parts)
    else:
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        content = [{"type": "image", "source": source}, {"type": "text", "text": question}]
    response = server.post(path, build_request(path, content, max_tokens=2, temperature=0))
    text, *_ = summarize_result(parse_result(path, response.content, is_stream=False))
    assert "red" in text.lower()
