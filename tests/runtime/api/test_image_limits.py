"""The limits on a request's images, which are enforced before the model runs."""

import io

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from PIL import Image

from llm_core.errors import RequestError
from llm_runtime.api.images import load_images
from llm_runtime.engines.images import decode_images

MIB = 2**20


def create_blank_png(width, height):
    file = io.BytesIO()
    Image.new("1", (width, height)).save(file, "PNG")
    return file.getvalue()


async def test_images_are_counted_once_for_each_choice():
    urls = ["data:image/png;base64,AAAA"] * 8
    assert len(await load_images(urls, (), choice_count=2)) == 8
    for excess_urls, choice_count in ((urls, 3), (urls * 100_000, 1)):
        with pytest.raises(RequestError, match="16 images at most"):
            await load_images(excess_urls, (), choice_count)


@pytest.mark.filterwarnings("error")
def test_pixels_are_counted_over_all_images():
    largest = create_blank_png(10_000, 10_000)
    assert decode_images([largest])[0].size == (10_000, 10_000)
    for files in ([largest, create_blank_png(1, 1)], [largest] * 16):
        with pytest.raises(RequestError, match="over 100,000,000 pixels"):
            decode_images(files)


async def test_fetched_bytes_are_counted_over_all_images():
    async def stream_megabytes(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(int(request.path[1:])):
            await response.write(bytes(MIB))
        return response

    async with RawTestServer(stream_megabytes, host="127.0.0.1") as image_server:

        async def fetch_images(*sizes):
            urls = [str(image_server.make_url(f"/{size}")) for size in sizes]
            return await load_images(urls, ["127.0.0.1"], choice_count=1)

        assert sum(map(len, await fetch_images(16, 16))) == 32 * MIB
        for sizes in ((16, 17), (1000,)):
            with pytest.raises(RequestError, match="larger than 32 MiB"):
                await fetch_images(*sizes)
