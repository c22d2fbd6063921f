// Code snippets for a chat request. They read API keys from the environment and never embed them.
// `keyCount` is 2 if the gateway and the model each have a key.

// JSON.stringify does not escape these, but terminals and editors interpret them.
const CONTROL_CHARACTERS = /[\u007f-\u009f\u2028-\u202e\u2066-\u2069]/g;
const API_KEY_VARIABLE = "OPENAI_API_KEY";
const MODEL_KEY_VARIABLE = "MODEL_API_KEY";
const MODEL_KEY_HEADER = "X-Llmservice-Model-Authorization";

/** Encode `value` as JSON, which is also valid Python for the types in a request. */
function encodeLiteral(value, indent) {
  const escapeCharacter = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return JSON.stringify(value, null, indent).replace(CONTROL_CHARACTERS, escapeCharacter);
}

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** Build a curl command. A quoted here-document avoids shell expansion and the argument size limit. */
export function buildCurlSnippet(baseUrl, request, keyCount) {
  const options = [
    `curl --no-buffer ${quoteForShell(`${baseUrl}/chat/completions`)}`,
    ...[
      `-H "Authorization: Bearer $${API_KEY_VARIABLE}"`,
      `-H "${MODEL_KEY_HEADER}: Bearer $${MODEL_KEY_VARIABLE}"`,
    ].slice(0, keyCount),
    "-H 'Content-Type: application/json'",
    "--data-binary @- <<'JSON'",
  ];
  return `${options.join(" \\\n  ")}\n${encodeLiteral({ ...request, stream: true }, 2)}\nJSON\n`;
}

export function buildPythonSnippet(baseUrl, request, keyCount) {
  const fields = Object.entries(request).map(([name, value]) => `${name}=${encodeLiteral(value, 4)},`);
  if (keyCount > 1)
    fields.push(`extra_headers={"${MODEL_KEY_HEADER}": "Bearer " + os.environ["${MODEL_KEY_VARIABLE}"]},`);
  return `${keyCount ? "import os\n\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${encodeLiteral(baseUrl)}, api_key=${keyCount ? `os.environ["${API_KEY_VARIABLE}"]` : '"none"'})
stream = client.chat.completions.create(
    ${fields.join("\n").replaceAll("\n", "\n    ")}
    stream=True,
)
for chunk in stream:
    for choice in chunk.choices:
        print(choice.delta.content or "", end="", flush=True)
`;
}
