"""Loads a request's images from data: URLs, or from the hosts in ALLOWED_IMAGE_HOSTS."""

import binascii
from collections.abc import Collection, Sequence

from llm_core.errors import RequestError
from llm_core.http.client import read_at_most

_MAX_IMAGES = 16
_MAX_FETCHED_BYTES = 32 * 2**20  # for all of a request's images, as if they had been in its body
_FETCH_TIMEOUT_SECONDS = 15


async def load_images(
    urls: Sequence[str], allowed_hosts: Collection[str], choice_count: int
) -> tuple[bytes, ...]:
    if len(urls) * choice_count > _MAX_IMAGES:
        raise _build_image_error(
            f"the request has {len(urls)} images and n={choice_count}; "
            f"it may have {_MAX_IMAGES} images at most, counted once for each choice"
        )
    images: list[bytes] = []
    for url in urls:
        remaining_bytes = _MAX_FETCHED_BYTES - sum(map(len, images))
        is_inline = url.startswith("data:")
        images.append(
            _decode_data_url(url)
            if is_inline
            else await _fetch_image(url, allowed_hosts, remaining_bytes)
        )
    return tuple(images)


def _decode_data_url(url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        if header.endswith(";base64"):
            return binascii.a2b_base64(payload)
    except ValueError:
        pass
    raise _build_image_error("an image's data: URL is not base64")


async def _fetch_image(raw_url: str, allowed_hosts: Collection[str], remaining_bytes: int) -> bytes:
    import aiohttp
    from yarl import URL

    hosts = {host.lower() for host in allowed_hosts}
    try:
        # The parser that checks the host is the one that connects, so they cannot disagree.
        url = URL(raw_url)
        is_allowed = url.scheme in ("http", "https") and url.host in hosts
    except ValueError:
        is_allowed = False
    if not is_allowed:
        raise _build_image_error(
            "an image's host is not in ALLOWED_IMAGE_HOSTS; send it as a data: URL"
        )

    try:
        timeout = aiohttp.ClientTimeout(total=_FETCH_TIMEOUT_SECONDS)
        # A redirect could lead to a host that is not allowed.
        async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as response:
            if response.status != 200:
                raise _build_image_error(f"{url.host} returned HTTP {response.status} for an image")
            image = await read_at_most(max(remaining_bytes, 0) + 1, response)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise _build_image_error(
            f"failed to fetch an image from {url.host}: {type(error).__name__}"
        ) from None
    if len(image) > remaining_bytes:
        raise _build_image_error(
            f"the images are larger than {_MAX_FETCHED_BYTES >> 20} MiB in total"
        )
    return image


def _build_image_error(message: str) -> RequestError:
    return RequestError(message, param="messages")
