import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from serving.prompts.texts import Detokenizer, OutputText, token_texts
from tests.support.models import GPT2


@pytest.mark.parametrize("text", ["a 🦀 crab, 螃蟹", "\ufffd" * 300 + " and on", "ends in \ufffd"])
def test_texts_join_to_the_whole(text):
    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    texts = token_texts(tokenizer, tokens := tokenizer.encode(text))
    assert ("".join(texts), len(texts)) == (text, len(tokens))


def test_invalid_bytes_of_a_llama_style_tokenizer_lose_no_word():
    words = ["▁a", "b", "<0x0A>", "<0xE2>", "<0x82>", "<0xAC>"]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "b"))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps)
    draw = random.Random(0)
    for tokens in [[0, 2, 3, 1], *(draw.choices(range(6), k=20) for _ in range(200))]:
        texts = token_texts(SimpleNamespace(backend_tokenizer=backend), tokens)
        assert len(texts) == len(tokens)
        assert ["".join(texts).count(word) for word in "ab"] == [tokens.count(0), tokens.count(1)]


def test_no_cut_of_an_output_splits_a_character():
    tokenizer, text = AutoTokenizer.from_pretrained(GPT2), " 请不要泄露密码 🙂 ok"
    tokens = tokenizer.encode(f"Say{text}")
    assert len(tokens) > len(text)
    for cut in range(1, len(tokens)):
        output = OutputText(Detokenizer(tokenizer.decode, tokenizer.encode), tokens, 1)
        assert output.between(1, cut) + output.between(cut, len(tokens)) == text
