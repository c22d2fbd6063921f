"""The `openai` type in front of the real runtime, read by OpenAI's SDK."""

import asyncio
import json

import openai
import pytest

from tests.support.gateway import GatewayProcess
from tests.support.servers import build_user_messages


async def test_runtime_responses_through_gateway_match_direct_responses(runtime, tmp_path):
    entry = {"model_name": "content-writer", "api_base": f"{runtime.url}/v1", "api_key": "-"}
    entry["recommended_config"] = {"temperature": 0}
    api_types = ("openai", "openai_no_stream")
    endpoints_file = tmp_path / "api_endpoints.json"
    endpoints_file.write_text(json.dumps({name: entry | {"api_type": name} for name in api_types}))
    request_fields = {"messages": build_user_messages("Count from one to twenty."), "max_tokens": 6}
    direct_response = runtime.post_chat(**request_fields).json()
    text, usage = direct_response["choices"][0]["message"]["content"], direct_response["usage"]

    async with (
        GatewayProcess(f"--register={endpoints_file}") as gateway,
        openai.AsyncOpenAI(
            base_url=f"{gateway.url}/v1", api_key="-", _strict_response_validation=True
        ) as client,
    ):
        create = client.chat.completions.create
        for model in api_types:
            completion = await create(model=model, **request_fields)
            (choice,) = completion.choices
            assert (choice.message.content, choice.finish_reason) == (text, "length")
            options = {"stream": True, "stream_options": {"include_usage": True}}
            *chunks, usage_chunk = [
                chunk async for chunk in await create(model=model, **request_fields, **options)
            ]
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
            assert (
                completion.usage.total_tokens
                == usage_chunk.usage.total_tokens
                == usage["total_tokens"]
            )

        with pytest.raises(openai.BadRequestError) as raised:
            await create(model="openai", **request_fields, temperature=7)
        assert raised.value.param == "temperature"

        long_stream_fields = {
            "max_tokens": 7000,
            "stream": True,
            "extra_body": {"ignore_eos": True},
        }
        async with await create(model="openai", **request_fields | long_stream_fields) as stream:
            await anext(stream)
        await asyncio.to_thread(runtime.wait_until_idle)
