// A chat as plain data, and the requests and the export that are built from it.
//
// A turn is {text, images, replies}, with one reply for each column. A reply is {model, settings,
// text, reasoning}, and may have `fallback`, `end`, `isStopped`, `error` and `regenerateError`.

/** Return whether the user's message was rejected for its content, and would fail every later turn. */
export const isRejected = ({ error }) =>
  error?.code === "moderation_flagged" || [400, 413].includes(error?.status);

export const hasOutput = (reply) => Boolean(reply.text || reply.reasoning || reply.end);

export const hasRegenerateFailed = ({ previous, error, text }) => previous?.text && (error || !text.trim());

/** Return the reply to keep once `reply` has ended. While it streams, `previous` is the one it replaces. */
export function selectFinalReply(reply) {
  const { previous, ...newReply } = reply;
  return hasRegenerateFailed(reply) ? { ...previous, regenerateError: reply.error } : newReply;
}

/** Build the request for the last turn's reply in `column`. */
export function buildConversation(turns, column) {
  const { model, settings } = turns.at(-1).replies[column];
  const messages = settings.system ? [{ role: "system", content: settings.system }] : [];
  let unansweredTurns = [];
  for (const turn of turns.slice(0, -1)) {
    if (isRejected(turn.replies[column])) continue;
    unansweredTurns.push(turn);
    // One column is one conversation, whichever models wrote it. In a comparison, each has its own.
    const reply = [turn.replies[column], ...turn.replies].find(
      (candidate) => turn.replies.length === 1 || candidate.model === model,
    );
    if (!reply?.text.trim()) continue;
    messages.push(buildUserMessage(unansweredTurns), { role: "assistant", content: reply.text.trim() });
    unansweredTurns = [];
  }
  messages.push(buildUserMessage([...unansweredTurns, turns.at(-1)]));
  return { messages, ...settings.sampling };
}

/** Join `turns` into one message, since many chat templates require alternating roles. */
function buildUserMessage(turns) {
  const text = turns.flatMap((turn) => turn.text || []).join("\n\n");
  const parts = turns.flatMap((turn) => turn.images).map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length ? parts.concat(text ? { type: "text", text } : []) : text };
}

/** Format `turns` as Markdown. `headings` is {system, user, getAuthor(reply, column)}. */
export function formatTranscript(turns, headings) {
  const blocks = [];
  let lastSystem = "";
  for (const { text, images, replies } of turns) {
    const { system } = replies[0].settings;
    if (system !== lastSystem) blocks.push(`## ${headings.system}`, system);
    lastSystem = system;
    blocks.push(`## ${headings.user}`, ...images.map((url) => `![](${url})`), text);
    for (const [column, reply] of replies.entries()) {
      if (!hasOutput(reply)) continue;
      const quotedReasoning = reply.reasoning && reply.reasoning.trim().replace(/^/gm, "> ");
      blocks.push(`## ${headings.getAuthor(reply, column)}`, quotedReasoning, reply.text.trim());
    }
  }
  return `${blocks.filter(Boolean).join("\n\n")}\n`;
}
