"""A real model that gives one answer to everything, so that a test chooses the words."""

from tokenizers import AddedToken, Tokenizer

from tests.models import VOCABULARY, save, tiny_model


def save_with_answer(folder, smol, pieces):
    """Each piece is one token. The layers add nothing, and the head maps a token to the next."""
    model = tiny_model(vocab_size=VOCABULARY + 32, tie_word_embeddings=False)
    embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    embedding.zero_()[:VOCABULARY, 0] = 1
    head.zero_()[model.config.eos_token_id, len(pieces)] = 10
    for index in range(len(pieces)):
        head[VOCABULARY + index, index] = 10
        embedding[VOCABULARY + index, index + 1] = 1
    path = str(save(model, folder, smol) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_tokens([AddedToken(piece, normalized=False) for piece in pieces])
    tokenizer.save(path)
    return folder
