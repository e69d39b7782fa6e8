"""A patient keeps the split and the teacher that release 57220de gave them."""

from dopafed_common.privacy.assignment import draw, is_held_out, teacher_of

KEY = bytes(range(32))


def test_assignments_are_those_of_the_release():
    assert draw(KEY, "split P-1") == 0.10801483622725883
    assert [teacher_of(f"P-{number}", KEY, 300) for number in range(4)] == [122, 72, 284, 99]
    assert [number for number in range(20) if is_held_out(f"P-{number}", KEY, 0.2)] == [1, 6, 11, 12, 13, 19]
