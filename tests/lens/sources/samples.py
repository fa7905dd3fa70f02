"""Made-up inputs for real models."""

import numpy as np
from PIL import Image
from transformers import BertTokenizer

_PARTS = [
    ["The farmer", "A young doctor", "My neighbour", "The old committee", "Nobody in the town"],
    ["quietly repaired", "never understood", "loved", "described", "paid too much for"],
    ["the broken clock", "a terrible film", "the wonderful garden", "every letter", "the bridge"],
    [".", "last winter .", "before the storm reached the coast .", "and then went home ."],
]

_WORDS = sorted({word for part in _PARTS for phrase in part for word in phrase.lower().split()})
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
TOKENIZER = BertTokenizer(vocab={word: number for number, word in enumerate(VOCABULARY)})


def sentences(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(part) for part in _PARTS) for _ in range(count)]


def save_images(folder, count):
    """Patches of colour, from coarse to fine."""
    rng = np.random.default_rng(0)
    folder.mkdir()
    for number in range(count):
        patches = rng.integers(256, size=(2 + number, 2 + number, 3), dtype=np.uint8)
        Image.fromarray(patches).resize((64, 48)).save(folder / f"{number}.png")
