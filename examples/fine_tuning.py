"""What did fine-tuning on film reviews change, on reviews and on other text?

    python examples/fine_tuning.py [REVIEWS.txt OTHER.txt]

Without files, it makes up simple reviews, and takes the other text from Python's own help.
"""

import itertools
import random
import re
import sys
from pydoc_data.topics import topics

from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import twinlens as tl

BASE = "distilbert/distilbert-base-uncased"
TUNED = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def default_texts(count):
    parts = [
        ["The film", "The acting", "Its ending", "The script", "Every scene", "The music"],
        ["is", "feels", "turns out to be", "is never", "is somehow", "is far from"],
        ["dull.", "moving.", "a mess.", "a delight.", "tedious.", "clever.", "flat.", "superb."],
    ]
    reviews = [" ".join(words) for words in itertools.product(*parts)]
    prose = " ".join(" ".join(topics.values()).split())
    other = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,90}\.", prose)))
    return [random.Random(0).sample(texts, count) for texts in (reviews, other)]


def main(reviews, other):
    tuned, base = (AutoModelForSequenceClassification.from_pretrained(TUNED) for _ in range(2))
    # The base keeps the tuned head, so that both make predictions and differ only below it.
    base.distilbert = AutoModel.from_pretrained(BASE)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    return tl.compare(
        {
            "base": tl.subject(base, tokenizer=tokenizer),
            "tuned": tl.subject(tuned, tokenizer=tokenizer),
        },
        ["cka_debiased", "same_prediction", "patching"],
        input_sets={"reviews": reviews, "other text": other},
        components="matching",
    )


if __name__ == "__main__":
    result = main(*sys.argv[1:] or default_texts(200))
    print(result.summary, *result.warnings, sep="\n\n")
    result.save("fine-tuning")
