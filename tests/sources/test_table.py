import numpy as np
import pytest

from prunus.sources.table import parse_nested

WORDS = ["a", "it's", '"', " ", "b c"] * 9


@pytest.mark.parametrize("text", [str(WORDS), str(np.array(WORDS))], ids=["python", "numpy"])
def test_printed_list_of_strings_is_parsed(text):
    assert parse_nested(text) == WORDS
