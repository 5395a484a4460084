// Conversations, kept in this browser. Each has a key of its own, so tabs do not overwrite others.

const PREFIX = "cake.chat.v1.";

/** It takes the settings of the one before. */
export function newConversation({ model = "", system = "", temperature = "" } = {}) {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { id, model, system, temperature, messages: [], changed: Date.now() };
}

function read(key) {
  try {
    const conversation = JSON.parse(localStorage.getItem(key));
    return conversation.messages.length ? [conversation] : [];
  } catch {
    return [];
  }
}

export const conversations = () =>
  Object.keys(localStorage)
    .filter((key) => key.startsWith(PREFIX))
    .flatMap(read)
    .sort((a, b) => b.changed - a.changed);

/** Returns false if the browser has no room. Nothing older is dropped to make some. */
export function save(conversation) {
  try {
    if (conversation.messages.length)
      localStorage.setItem(PREFIX + conversation.id, JSON.stringify(conversation));
    return true;
  } catch {
    return false;
  }
}

export const remove = (conversation) => localStorage.removeItem(PREFIX + conversation.id);
