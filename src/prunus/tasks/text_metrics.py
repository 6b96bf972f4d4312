"""Word error rate and ROUGE-L, with a word segmentation that is valid in every script."""

import unicodedata

from prunus.errors import import_optional

# Scripts without spaces between words: Chinese, Japanese, Thai, Lao, Khmer and Burmese.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}]"
_LETTERS = rf"(?:(?!{_UNSPACED})[\p{{L}}\p{{N}}]\p{{M}}*)+"
# An apostrophe or a zero-width joiner or non-joiner is part of a word only between letters.
_WORD_PATTERN = rf"(?={_UNSPACED})\X|{_LETTERS}(?:['\u200c\u200d]{_LETTERS})*"


def split_words(text: str) -> list[str]:
    """Return the words of `text`, without case or punctuation but with their combining marks.

    In a script without spaces, each grapheme cluster is a word.
    """
    normalized = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return import_optional("regex", "text").findall(_WORD_PATTERN, normalized)


def count_word_errors(texts: list[str], references: list[str]) -> tuple[list[int], list[int]]:
    """Return the word edit distance of each of `texts`, and the word count of its reference."""
    word_error_rate = import_optional("torchmetrics.functional.text", "audio").word_error_rate
    error_counts, word_counts = [], []
    for text, reference in zip(texts, references, strict=True):
        words, expected = split_words(text), split_words(reference)
        rate = float(word_error_rate(" ".join(words), " ".join(expected))) if expected else 0
        error_counts.append(round(rate * len(expected)) if expected else len(words))
        word_counts.append(len(expected))
    return error_counts, word_counts


def compute_rouge_l(text: str, reference: str) -> float:
    """Return the ROUGE-L F-measure of `text` against `reference`, from 0 to 1."""
    if split_words(text) == split_words(reference):
        return 1.0  # The library gives 0 for two empty texts.
    rouge_score = import_optional("torchmetrics.functional.text", "text").rouge_score
    # The default normalizer deletes every character outside a-z and 0-9.
    scores = rouge_score(
        text, reference, rouge_keys="rougeL", normalizer=str, tokenizer=split_words
    )
    return float(scores["rougeL_fmeasure"])
