"""`sdk URL KEY PROMPT MAX_TOKENS` prints each delta that the openai SDK receives, as JSON."""

import json
import sys

from openai import OpenAI


def main(url: str, api_key: str, prompt: str, max_tokens: str) -> None:
    client = OpenAI(base_url=f"{url}/v1", api_key=api_key or "unused", timeout=120, max_retries=4)
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": prompt}],
        temperature=0,
        max_tokens=int(max_tokens),
        stream=True,
    )
    for chunk in stream:
        if chunk.choices and (text := chunk.choices[0].delta.content):
            print(json.dumps(text), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
