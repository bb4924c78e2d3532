import pytest

from tests.support import assert_close

TOLERANCE = 5e-5


def assert_frames(actual, expected):
    assert_close(actual.int(), expected.int(), 1)
    assert (actual != expected.cpu()).float().mean() <= 0.001


def assert_calls(schedule, calls):
    """The reference's calls: which chunks, at what times, and what each of them sees."""
    for call in calls:
        if call["step"] is None:
            steps = dict.fromkeys(range(schedule.first))
        else:
            steps = schedule.iteration(call["step"]).steps
            nearly_clean = schedule.nearly_clean(steps[min(steps)])
            assert call["nearly_clean"] == (nearly_clean and schedule.settings.distilled)
            steps = ({min(steps) - 1: None} if call["clean_first"] else {}) | steps
        times = [0.9999 if step is None else schedule.times[step] for step in steps.values()]
        seen = [schedule.visible(*pair) for pair in steps.items()]
        assert min(steps) == call["first_chunk"]
        assert times == pytest.approx(call["t"], rel=1e-6)
        assert [[chunks.start, chunks.stop] for chunks in seen] == call["kv"]
