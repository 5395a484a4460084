"""From a request's text to token ids, with the model's own tokenizer and chat template."""

import threading
from pathlib import Path
from typing import Any

import jinja2
from tokenizers import Tokenizer


class PromptError(Exception):
    """The request's text cannot become a prompt. The message is for its sender, not the log."""


class Prompts:
    """Safe to call from several threads."""

    def __init__(self, folder: Path) -> None:
        from transformers import PreTrainedTokenizerFast

        self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(
            folder, local_files_only=True
        )
        self._tokenizer.model_max_length = 1 << 62  # the context is checked, and named, elsewhere
        self._lock = threading.Lock()  # transformers changes the tokenizer's settings per call
        self.decoder = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.longest_token = max(map(len, self.decoder.get_vocab()))

    def text(self, text: str) -> list[int]:
        """A raw prompt. Its author may write control tokens, as there is no template to."""
        with self._lock:
            return list(self._tokenizer.encode(text))

    def chat(self, messages: list[dict[str, str]]) -> list[int]:
        """A control token in a message stays text."""
        if not self._tokenizer.chat_template:
            raise PromptError("this model has no chat template; use /v1/completions")
        try:
            with self._lock:
                ids = self._tokenizer.apply_chat_template(
                    messages,
                    add_generation_prompt=True,
                    sanitize_control_tokens=True,
                    return_dict=False,
                )
        except (jinja2.TemplateError, ValueError) as error:
            raise PromptError(f"the model's chat template refused the messages: {error}") from None
        return list(ids)
