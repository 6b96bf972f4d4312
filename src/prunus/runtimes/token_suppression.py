"""A faster equivalent of transformers' `SuppressTokensLogitsProcessor`.

That one searches the vocabulary for each suppressed token at every step. For Whisper's list, the
search takes about as long as the step of a small quantized decoder.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from prunus.runtimes.generation_cache import import_transformers


@dataclass(frozen=True, eq=False)
class _TokenSuppressor:
    token_ids: Tensor

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        is_valid = (self.token_ids >= 0) & (self.token_ids < scores.shape[-1])
        return scores.index_fill(-1, self.token_ids[is_valid].long(), -float("inf"))


def build_logits_processors(generator: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the logits processors of `generator`, with tokens suppressed by index."""
    processors = generator._get_logits_processor(*args, **kwargs)
    slow_class = import_transformers("generation").SuppressTokensLogitsProcessor
    return type(processors)(
        _TokenSuppressor(each.suppress_tokens) if type(each) is slow_class else each
        for each in processors
    )
