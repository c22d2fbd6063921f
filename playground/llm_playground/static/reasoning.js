// Some servers leave a model's reasoning at the start of its text, between these tags.

const [OPEN_TAG, CLOSE_TAG] = ["<think>", "</think>"];

/** Yield `events`, moving a leading <think> block from `text` to `reasoning`. */
export async function* extractReasoning(events) {
  let field = null; // "text" or "reasoning", once the start of the output determines it
  let buffer = "";
  try {
    for await (const event of events) {
      if (!event.text || field === "text") {
        yield event;
        continue;
      }
      if (event.reasoning) yield { type: "words", reasoning: event.reasoning };
      buffer += event.text;
      if (!field) {
        const trimmedBuffer = buffer.trimStart();
        if (trimmedBuffer.startsWith(OPEN_TAG))
          [field, buffer] = ["reasoning", trimmedBuffer.slice(OPEN_TAG.length)];
        else if (OPEN_TAG.startsWith(trimmedBuffer)) continue;
        else field = "text";
      }
      if (field === "reasoning") {
        const closeTagIndex = buffer.indexOf(CLOSE_TAG);
        // The last few characters may be the start of the closing tag.
        const end = closeTagIndex < 0 ? Math.max(buffer.length - CLOSE_TAG.length, 0) : closeTagIndex;
        yield { type: "words", reasoning: buffer.slice(0, end) };
        buffer = buffer.slice(closeTagIndex < 0 ? end : end + CLOSE_TAG.length);
        if (closeTagIndex < 0) continue;
        field = "text";
      }
      yield { type: "words", text: buffer };
      buffer = "";
    }
  } finally {
    if (buffer) yield { type: "words", [field ?? "text"]: buffer };
  }
}
