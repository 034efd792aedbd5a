"""What comes back: results with their classes, errors with their details, and whole objects."""

import collections
import datetime
import decimal
import enum
import json
import operator
import pickle
import sys
import types
import zoneinfo

import numpy as np
import pytest

from fleetrpc.client import RemoteError, UnsendableError, aio
from lab import TOKEN

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

LIBRARY = """
import collections, os
class Output(collections.OrderedDict):
    def __init__(self, logits):
        super().__init__(logits=logits)
        self.logits = logits
    def __getitem__(self, key): return list(self.values())[key] if key == 0 else super().__getitem__(key)
    def to_tuple(self): return tuple(self.values())
def output(): return Output([1, 2])
def pair(): return collections.namedtuple("Pair", "left right")(1, 2)
"""


class Colour(enum.Enum):
    RED = 1
    GREEN = 2


class Optimizer:
    def __init__(self):
        self.groups = [{"rate": 1}]
        self.colour = Colour.RED
        self._steps = 3


def test_a_dict_of_a_librarys_class_is_a_dict_with_its_fields_and_methods(session):
    output = session.load_module(source=LIBRARY)["output"]()
    assert isinstance(output, dict)
    assert json.dumps(output) == '{"logits": [1, 2]}'
    assert output.logits == output[0] == [1, 2]
    assert output.to_tuple() == ([1, 2],)
    assert pickle.loads(pickle.dumps(output)) == {"logits": [1, 2]}


def test_a_librarys_named_tuple_keeps_its_fields(session):
    pair = session.load_module(source=LIBRARY)["pair"]()
    assert pair == (1, 2)
    assert pickle.loads(pickle.dumps(pair)).right == 2


def test_a_member_of_an_enum_equals_the_hosts(session):
    colour = session.remote(Optimizer)().colour
    assert colour == Colour.RED
    assert colour != Colour.GREEN
    assert {Colour.RED: "found"}[colour] == "found"


def test_a_global_object_equals_the_hosts(session):
    marker = object()
    assert session.remote(lambda: marker)() == marker


def test_changing_a_copy_of_a_field_earns_a_warning(session):
    optimizer = session.remote(Optimizer)()
    with pytest.warns(RuntimeWarning, match="changes only a copy of the field 'groups'"):
        optimizer.groups[0]["rate"] = 2
    assert optimizer.groups == [{"rate": 1}]


def test_a_field_can_be_added_to_without_a_warning(session):
    optimizer = session.remote(Optimizer)()
    optimizer.groups += [{"rate": 2}]
    assert len(optimizer.groups) == 2


@pytest.mark.parametrize(
    "work",
    [
        *(float, int, complex, abs, round, operator.neg, "{:.2f}".format),
        *(lambda x: x + 1, lambda x: 1 - x, lambda x: x * x, lambda x: x**2, lambda x: x < 3, lambda x: max(x, 9)),
    ],
)
def test_arithmetic_on_a_handle_gives_the_remote_answer(session, work):
    number = decimal.Decimal("2.5")
    assert work(session.remote(lambda: number)()) == work(number)


def test_arithmetic_that_the_object_lacks_is_a_type_error(session):
    with pytest.raises(TypeError, match="unsupported operand"):
        session.remote(Optimizer)() + 1


async def test_arithmetic_with_asyncio_says_what_to_do(shared_lab):
    async with aio.connect_tracker(shared_lab.address, token=TOKEN) as tracker, tracker.request("board") as session:
        with pytest.raises(TypeError, match="pass the handle to a remote function"):
            float(await session.tensor(np.ones(())))


def test_a_librarys_exception_is_caught_by_its_class(session):
    with pytest.raises(json.JSONDecodeError) as caught:
        session.remote(json.loads)("[1,")
    assert isinstance(caught.value, RemoteError)
    assert caught.value.pos == 3
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ValueError)


if sys.version_info >= (3, 11):  # which has groups of exceptions

    def test_a_group_of_exceptions_keeps_its_members(session):
        with pytest.raises(ExceptionGroup) as caught:  # noqa: F821
            session.get_function("execute")("raise ExceptionGroup('two', [KeyError('a'), OSError(2, 'gone', 'file')])")
        for group in caught.value, pickle.loads(pickle.dumps(caught.value)):
            assert group.subgroup(KeyError).exceptions[0].args == ("a",)
            assert group.exceptions[1].filename == "file"


def test_an_exception_whose_class_cannot_be_made_here_is_still_its_base(session):
    class Closed(ValueError):  # noqa: N818
        def __init_subclass__(cls):
            raise TypeError("it is final")

    def fail():
        raise Closed("why")

    with pytest.raises(ValueError, match="why"):
        session.remote(fail)()


def test_get_keeps_a_mask(session):
    fetched = session.get(session.remote(lambda: np.ma.array([1, 2], mask=[0, 1]))())
    assert fetched.tolist() == [1, None]


def test_a_masked_array_is_no_tensor(session):
    with pytest.raises(UnsendableError, match="no mask"):
        session.tensor(np.ma.array([1, 2], mask=[0, 1]))


def test_get_keeps_dates_and_exact_numbers(session):
    moment = datetime.datetime(2030, 1, 2, 3, tzinfo=zoneinfo.ZoneInfo("UTC"))
    values = [moment, moment.date(), datetime.timedelta(1, 2), decimal.Decimal("0.10"), 1 + 2j]
    assert repr(session.get(session.remote(lambda: values)())) == repr(values)


@pytest.mark.parametrize(
    ("make", "lost"),
    [(Optimizer, "_steps"), (lambda: type("Rows", (), {"__iter__": lambda _: iter("ab")})(), "all but")],
)
def test_get_says_what_it_leaves_out(session, make, lost):
    with pytest.warns(RuntimeWarning, match=f"only part of .* lacks {lost}"):
        session.get(session.remote(make)())


def test_get_is_silent_when_it_leaves_nothing_out(session):
    made = session.remote(lambda: types.SimpleNamespace(a=collections.deque([1]), b=range(1)))()
    assert session.get(made) == {"a": [1], "b": [0]}


def test_a_notebook_is_shown_values_but_not_the_objects_own_html(session):
    page = session.remote(lambda: type("Page", (), {"_repr_html_": lambda _: "<script>", "__repr__": lambda _: "p"})())
    assert page()._repr_mimebundle_() == {"text/plain": "<Page on w1>\np"}


def test_a_worker_cannot_have_the_host_make_an_object_of_its_choice(session, tmp_path):
    form = f"Form('instance', [None, 'subprocess', 'Popen'], 'object', None, {{'args': 'touch {tmp_path}/ran'}})"
    session.get_function("execute")("from fleetrpc.common.wire.forms import Form")
    assert type(session.get_function("evaluate")(form)) is object
