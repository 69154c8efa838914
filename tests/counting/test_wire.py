"""Reading many protocol buffers in step gives what reading each alone does."""

from hypothesis import given
from hypothesis import strategies as st

from cliffless.counting.hlo.wire import Message, columns, unpacked


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number >> 7)


numbers = st.integers(-(2**63), 2**63 - 1)
fields = st.one_of(
    st.builds(lambda field, x: varint(field << 3) + varint(x), st.sampled_from([1, 35]), numbers),
    st.builds(
        lambda field, x: varint(field << 3 | 2) + varint(len(x)) + x,
        st.sampled_from([2, 68]),
        st.binary(max_size=200),
    ),
    st.binary(min_size=4, max_size=4).map(lambda x: varint(24 << 3 | 5) + x),
    st.binary(min_size=8, max_size=8).map(lambda x: varint(25 << 3 | 1) + x),
)


@given(st.lists(st.lists(fields).map(b"".join)))
def test_columns(messages):
    alone = list(map(Message, messages))
    assert columns(messages, (1, 35), (2, 68)) == [
        *([each.integer(field) for each in alone] for field in (1, 35)),
        *([each.data(field) for each in alone] for field in (2, 68)),
    ]


@given(st.lists(numbers))
def test_packed_integers(values):
    assert unpacked(b"".join(map(varint, values))) == values
