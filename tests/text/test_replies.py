from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from cake.text.prompts import Prompts
from cake.text.replies import Decoder, Spelling, StopStrings

WORDS = st.text("ab", max_size=4)


@given(st.lists(WORDS, max_size=8), st.lists(WORDS, max_size=3))
def test_stop_strings_do_not_depend_on_how_text_arrives(pieces, stops):
    whole = "".join(pieces)
    ends = (
        end - max(sizes)
        for end in range(len(whole) + 1)
        if (sizes := [len(stop) for stop in stops if stop and whole[:end].endswith(stop)])
    )
    cut, stream, text = next(ends, None), StopStrings(stops), ""
    for piece in pieces:
        text += "" if stream.found else stream.feed(piece)
    assert (text + stream.held, bool(stream.found)) == (whole[:cut], cut is not None)


def test_characters_arrive_whole_and_special_tokens_never(smol):
    prompts = Prompts(smol)
    reply = Decoder(prompts.decoder, prompts.text("日本"))
    pieces = [reply.feed(token) for token in prompts.text(" 語🍰<|im_start|> ok")]
    assert "" in pieces
    assert "".join(pieces) == " 語🍰 ok"


def test_the_bytes_of_tokens_add_up_to_their_text(smol):
    prompts, text = Prompts(smol), "".join(map(chr, range(0x20, 0x180))) + "\n\t🍰<|im_end|>"
    assert b"".join(map(prompts.spelling, prompts.text(text))) == text.encode()
    assert [*map(Spelling(byte_fallback_tokenizer()), [0xF0, 256])] == [b"\xf0", b" the"]


def byte_fallback_tokenizer():
    """As Llama 2's: id N is the byte N, and 256 is a word."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁the": 256}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def test_a_prompt_that_ends_in_bytes_leaves_nothing_in_the_reply():
    assert Decoder(byte_fallback_tokenizer(), list("饕餮饕".encode())).feed(256) == " the"


def test_stray_bytes_do_not_end_a_reply():
    reply = Decoder(byte_fallback_tokenizer(), [])
    assert "".join(map(reply.feed, [256, 0x0A, 0xF0, 0x9F, 256, 256])) == "the\n\ufffd the the"


def test_a_run_of_tokens_that_finish_no_character_is_not_held_for_ever():
    reply = Decoder(byte_fallback_tokenizer())
    assert "".join(map(reply.feed, [256, *[0x80] * 128])) == "the" + "\ufffd" * 128
    assert reply.feed(256) == " the"
