"""An answer whose arrays were encoded apart is the same as one encoded whole."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from pd_engine.api.dialects.long_arrays import encode, long_array

TEXT = st.text('\0[],"\\a😀', max_size=4)
ARRAYS = st.lists(st.lists(st.none() | st.dictionaries(TEXT, TEXT, max_size=2), max_size=3))


@given(TEXT, ARRAYS)
def test_any_text_may_stand_beside_any_number_of_arrays(text, arrays):
    def answer(as_array):
        return {text: [{"text": text, "rows": as_array(iter(rows))} for rows in arrays]}

    assert encode(answer(long_array)) == msgspec.json.encode(answer(list))
