"""The pickler that `vramsim.record` writes with."""

import copy
import io
import pickle
import tracemalloc

import pytest
from vramsim import _native

FRAMES = [{"filename": f"model{line}.py", "line": line, "name": "forward"} for line in range(400)]


def snapshot(events):
    history = [
        {
            "action": "alloc",
            "addr": (1 << 47) + index,
            "user_metadata": f"step {index}",
            "frames": FRAMES[index % 370 :][:30],
        }
        for index in range(events)
    ]
    block = {"frames": history[0]["frames"], "state": "active_allocated"}
    return {
        "segments": [{"blocks": [block], "segment_pool_id": (0, 1), "is_expandable": False}],
        "device_traces": [[], history],
        "others": [None, 0.5, -1, -(1 << 63), (1 << 64) - 1, (), "é\U0001f600", {"frames": []}],
    }


class Pieces:
    def __init__(self, on_write):
        self.write = on_write


def test_python_reads_back_what_was_written_and_equal_stacks_are_one():
    original, file = snapshot(70_000), io.BytesIO()
    expected = copy.copy(original) | {"device_traces": [[], list(original["device_traces"][1])]}
    _native.dump_snapshot(original, file)
    again = pickle.loads(file.getvalue())
    assert again == expected
    assert len({id(event["frames"]) for event in again["device_traces"][1]}) == 370


def test_a_value_of_another_class_becomes_text():
    file = io.BytesIO()
    _native.dump_snapshot({"range": range(3)}, file)
    assert pickle.loads(file.getvalue()) == {"range": "range(0, 3)"}


def test_the_file_gets_small_pieces_and_events_are_freed_on_the_way():
    original, seen = snapshot(70_000), []
    events = original["device_traces"][1]
    file = Pieces(lambda piece: seen.append((len(piece), events.count(None))))
    tracemalloc.start()
    _native.dump_snapshot(original, file)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    sizes, freed = zip(*seen, strict=True)
    assert max(sizes) <= 1 << 20 and peak_bytes < 2 << 20
    assert 0 < freed[0] < freed[1] < freed[-1] == len(events)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), InterruptedError(), OSError(28, "full")])
def test_an_error_of_the_file_is_raised_as_it_is(error):
    def refuse(_piece):
        raise error

    with pytest.raises(type(error)) as raised:
        _native.dump_snapshot(snapshot(70_000), Pieces(refuse))
    assert raised.value is error
