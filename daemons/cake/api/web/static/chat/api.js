// The chat page is an ordinary client of the OpenAI API.

import { HttpError, send } from "../common.js";

const KEY = "cake.key";

export const hasKey = () => localStorage.getItem(KEY) !== null;
export const keepKey = (key) => localStorage.setItem(KEY, key.trim());

function call(method, path, options) {
  // A header holds bytes, and the master compares them with the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(localStorage.getItem(KEY) ?? ""));
  return send(method, path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

export async function listModels() {
  return (await (await call("GET", "/v1/models")).json()).data.map((model) => model.id);
}

/** The chunks of a stream of server-sent events. One that is cut off throws. */
async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new HttpError(0, "the connection broke before the answer ended");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const data of lines
      .filter((line) => line.startsWith("data:"))
      .map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new HttpError(500, chunk.error.message);
      yield chunk;
    }
  }
}

/** Templates want turns to alternate, so a question that got no answer is left out. */
function request({ model, system, temperature, messages }) {
  const answerOf = (index) => messages[index | 1]; // questions are at the even places
  const turns = messages
    .slice(0, -1)
    .filter((_, index) => answerOf(index).content || answerOf(index) === messages.at(-1))
    .map(({ role, content }) => ({ role, content }));
  return {
    model,
    messages: system.trim() ? [{ role: "system", content: system }, ...turns] : turns,
    temperature: temperature === "" ? undefined : Number(temperature),
    stream: true,
    stream_options: { include_usage: true },
  };
}

/** Fills in the conversation's last message, calling `grew` as it does. */
export async function answer(conversation, signal, grew) {
  const [reply, began] = [conversation.messages.at(-1), performance.now()];
  const response = await call("POST", "/v1/chat/completions", {
    body: request(conversation),
    signal,
  });
  let first;
  for await (const { choices, usage } of chunks(response)) {
    const { delta = {}, finish_reason: finish } = choices[0] ?? {};
    reply.content += delta.content ?? "";
    reply.reasoning += delta.reasoning_content ?? "";
    reply.finish = finish ?? reply.finish;
    if (reply.content || reply.reasoning) first ??= performance.now();
    if (usage && first)
      reply.speed = speed(usage.completion_tokens, began, first, performance.now());
    grew();
  }
}

/** The rate is that of decoding, unless the answer came too nearly all at once to tell. */
function speed(tokens, began, first, end) {
  const rate = end - first > 100 ? (tokens - 1) / (end - first) : tokens / (end - began);
  return { tokens, rate: 1000 * rate, wait: (first - began) / 1000 };
}
