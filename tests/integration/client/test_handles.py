"""A handle's answers are about the remote object, and never about the handle."""

import pickle

import numpy as np
import pytest

from fleetrpc.client import FunctionNotFoundError, RemoteError, UnsendableError, aio
from lab import TOKEN

SOURCE = """
    import collections, dataclasses

    LIMIT = 3

    @dataclasses.dataclass(frozen=True)
    class Result:
        ok: bool

    class Plain:
        rate = 1
        def size(self): return 1

    shared = Plain()
    def same(): return shared
    def queue(items): return collections.deque(items)
    def rate_of(each): return each.rate
    def colliding_keys(): return {Result(-1): "a", Result(-2): "b"}
    def hidden():
        each = Plain()
        each.size = 0
        return each
"""


@pytest.fixture
def module(session):
    return session.load_module(source=SOURCE)


@pytest.fixture
async def aio_session(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        yield session


def test_a_field_has_its_value(module):
    assert module["Result"](False).ok is False
    assert module.LIMIT == 3


def test_a_missing_field_is_an_attribute_error_and_a_remote_error(module):
    result = module["Result"](False)
    assert not hasattr(result, "okay")
    with pytest.raises(RemoteError, match=r"worker w1: AttributeError.*okay") as caught:
        result.okay()
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), AttributeError)


def test_setting_a_field_changes_the_remote_object(module):
    plain = module["Plain"]()
    plain.rate = 5
    assert module["rate_of"](plain) == 5


def test_a_field_that_hides_a_method_is_a_field(module):
    assert module["Plain"]().size() == 1
    assert module["hidden"]().size == 0


def test_a_method_takes_one_call(session, module):
    plain = [module["Plain"]() for _ in range(2)][1]
    before = session._calls._channel.sent
    plain.size()
    assert session._calls._channel.sent == before + 1


def test_truth_and_length(module):
    assert not module["queue"]([])
    assert len(module["queue"]([1, 2])) == 2
    assert module["Plain"]()
    with pytest.raises(TypeError, match="has no len"):
        len(module["Plain"]())


def test_equality_and_hashes(module):
    assert module["Result"](True) == module["Result"](True)
    assert module["Result"](True) != module["Result"](False)
    assert module["Result"](True) in {module["Result"](True)}
    assert module["same"]() in {module["same"]()}
    assert module["Plain"]() != module["Plain"]()


def test_a_comparison_with_what_cannot_be_sent_is_refused(module):
    with pytest.raises(UnsendableError):
        assert module["Result"](True) == object()


def test_keys_with_one_hash_arrive_apart(module):
    assert module["colliding_keys"]()[module["Result"](-2)] == "b"


def test_an_object_is_no_array_and_no_container(module):
    with pytest.raises(TypeError, match="not a tensor"):
        np.asarray(module["Plain"]())
    with pytest.raises(TypeError, match="not iterable"):
        assert "same" in module


def test_a_tensor_answers_as_an_array(session):
    assert not session.tensor(np.array(False))
    assert session.tensor(np.array(0)) == 0
    assert (session.tensor([1, 2]) != session.tensor([1, 3])).tolist() == [False, True]
    assert len(session.empty([4, 2])) == 4
    with pytest.raises(TypeError, match=r"\.all\(\)"):
        bool(session.empty([2]))


async def test_with_asyncio_a_field_is_awaited(aio_session):
    result = await (await aio_session.load_module(source=SOURCE))["Result"](False)
    assert await result.ok is False
    with pytest.raises(TypeError, match=r"await handle\.ok"):
        bool(result.ok)
    with pytest.raises(AttributeError):
        await result.okay


async def test_with_asyncio_a_question_that_needs_a_call_is_refused(aio_session):
    module = await aio_session.load_module(source=SOURCE)
    assert await module["same"]() == await module["same"]()
    with pytest.raises(TypeError, match="remote function"):
        bool(await module["queue"]([]))


@pytest.mark.parametrize("question", [np.asarray, bool, lambda tensor: tensor == 0])
async def test_with_asyncio_a_tensors_contents_are_awaited(aio_session, question):
    with pytest.raises(TypeError, match=r"await tensor\.numpy"):
        question(await aio_session.tensor(np.array(0)))


def test_a_private_field_cannot_be_set_on_the_handle_alone(module):
    with pytest.raises(AttributeError, match="_count"):
        module["Plain"]()._count = 5


def test_handles_can_be_kept_in_an_array_of_objects(module):
    handles = [module["Plain"](), module["queue"]([1])]
    assert np.array(handles, dtype=object)[1] is handles[1]


def test_a_masked_array_is_not_fetched_without_its_mask(session):
    masked = session.get_function("evaluate")("__import__('numpy.ma').ma.array([1, 99], mask=[0, 1])")
    with pytest.raises(UnsendableError, match="mask"):
        masked.numpy()


def test_a_preloaded_function_needs_no_round_trip_and_equals_one_that_is_fetched(session):
    early = session.get_function("scale")
    assert not session._calls._channel
    assert early(2) == 4
    assert early == session.get_function("scale")


def test_a_preloaded_function_stays_the_one_that_was_asked_for(session):
    early = session.get_function("scale")
    session.remove_global_func("scale")
    session.remove_global_func("pid")
    assert early(2) == 4
    with pytest.raises(FunctionNotFoundError):
        session.get_function("pid")
