import json
import math
import re
from collections import Counter, namedtuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.envs.code.bridge import pack, unpack

SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.complex_numbers(allow_nan=False),
    st.text(),
    st.binary(),
)
VALUES = st.recursive(
    SCALARS | st.sets(SCALARS, max_size=1) | st.frozensets(SCALARS, max_size=1),
    lambda inner: (
        st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS | st.tuples(SCALARS), inner)
    ),
    max_leaves=6,
)


def crossed(value):
    return unpack(json.loads(json.dumps(pack(value))))


@settings(max_examples=50)
@given(VALUES)
def test_plain_data_crosses_with_its_types(value):
    assert repr(crossed(value)) == repr(value)


def test_awkward_values_cross():
    assert crossed(10**5000) == 10**5000
    assert math.isnan(crossed(math.nan))
    assert list(crossed(n * n for n in range(3))) == [0, 1, 4]
    assert repr(crossed(Counter("aab"))) == "{'a': 2, 'b': 1}"
    assert repr(crossed(namedtuple("Point", "x y")(1, 2))) == "(1, 2)"


def test_any_other_object_keeps_only_its_truth():
    class Anything:
        def __eq__(self, other):
            return True

    assert crossed(re.match("a", "a"))
    assert crossed([Anything()]) != [1]
    with pytest.raises(TypeError, match="only plain data"):
        pack([len], strict=True)
