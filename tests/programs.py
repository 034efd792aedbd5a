"""Generates small Python programs, to be run both locally and through a session.

A program has a script, modules of its own, and steps. A step either calls one of its functions, which is the only thing
that happens on the device, or does something on the host. Only what the manual's table of differences names is left
out, and each such place gives the name of its row.
"""

from dataclasses import dataclass, field

from hypothesis import strategies as st

PRELUDE = """
import collections, dataclasses, enum, functools, random, typing
import numpy as np
from random import random as draw

Pair = collections.namedtuple("Pair", "left right")
NOTHING = object()
count, table, items, scale = 0, {"a": 1}, [1], 2
view = {"items": items}

class Colour(enum.Enum):
    RED, GREEN = 1, 2
class Level(enum.IntEnum):
    LOW, HIGH = 1, 2
class Stack(list):
    def top(self): return self[-1]
class Record(dict):
    def __missing__(self, key): return key
class Label(str): pass
class Tagged(np.ndarray):
    def __array_finalize__(self, other): self.tag = getattr(other, "tag", None)
class Refusal(LookupError):
    def __init__(self, why, *, code):
        super().__init__(why)
        self.code = code
@dataclasses.dataclass
class Point:
    x: int
    tags: list = dataclasses.field(default_factory=list)
@dataclasses.dataclass(frozen=True, slots=True)
class Size:
    width: int = 1
class Base:
    made, log = 0, []
    def __init__(self, value):
        type(self).made += 1
        self.value = value
    def size(self): return scale * self.made
    @functools.cached_property
    def label(self): return f"made {self.made}"
    @classmethod
    def note(cls, value): cls.log.append(value)
class Child(Base):
    def size(self): return 1 + super().size()

def tagged(tag):
    array = np.arange(4).view(Tagged)
    array.tag = tag
    return array
def named(container, name):
    container.name = name
    return container
def make_counter():
    total, seen = 0, []
    def add(amount):
        nonlocal total
        total += amount
        seen.append(amount)
        return total
    def read(): return total, list(seen)
    return add, read
add, read = make_counter()
def remember(value, kept=[]):
    kept.append(value)
    return len(kept)
def is_nothing(value=NOTHING): return value is NOTHING
@functools.cache
def once(value):
    global count
    count += 1
    return count
@functools.singledispatch
def kind_of(value): return "other"
@kind_of.register
def _(value: list): return f"list of {scale}"
def counted(function):
    @functools.wraps(function)
    def wrapper(*args):
        wrapper.calls += 1
        return function(*args)
    wrapper.calls = 0
    return wrapper
@counted
def doubled(value): return scale * value
def helper(): return 0
def is_same(a, b):  # equal numbers may or may not be one object, by the row "Arguments"
    return a == b if type(a) is type(b) in (int, float) else a is b
point, weights = Point(0), np.zeros(2)
holder = Base.__new__(Base)
holder.config = table
class Plug:
    names = []
    def __init_subclass__(cls, *, name): Plug.names.append(name)
class Late(Plug, name="Late"): pass
def countdown(start):
    while start:
        yield start * scale
        start -= 1
    return "done"
"""

# Each is an expression, in which @ stands for a namespace of the program's.
_LEAVES = (
    *("None", "True", "-7", "2**70", "0.5", "'é'", "b'x'", "{1, 2}", "@Colour.RED", "@Level.HIGH", "@Label('l')"),
    *("@np.arange(3)", "@np.eye(2, 3).T", "@np.float32(2)", "@tagged('t')", "@Size(3)", "@Point(1)"),
    *("@collections.Counter('aab')", "@collections.defaultdict(list, a=[1])", "@collections.OrderedDict(b=1, a=2)"),
)
_WRAPPERS = (
    *("[{0}, {1}]", "({0}, {1})", "dict(a={0}, b={1})", "@Pair({0}, {1})", "@Stack([{0}, {1}])", "@Record(k={0})"),
    *("@named(@Stack([{0}]), 'n')", "@Point(2, [{0}])"),
)
# What a function can do.
_STATEMENTS = (
    "@count += 1",
    "@table['a'] += @scale",
    "@items.append(len(@items))",
    "@view['items'].append(0)",
    "@Base.note(@count)",
    "@Base(0)",
    "@Child(0)",
    "@add(@scale)",
    "@remember(0)",
    "@once(@scale)",
    "@doubled(1)",
    "@random.seed(3); result.append(@draw())",
    "@np.random.seed(3); result.append(@np.random.rand())",
    "result.append((@count, @scale, dict(@table), list(@items), list(@view['items'])))",
    "result.append((@Base.made, @Child.made, list(@Base.log), @Child.size(@Child.__new__(@Child))))",
    "result.append((@read(), @doubled.calls, @helper(), @is_nothing(), @is_nothing(@NOTHING)))",
    "result.append((@kind_of(a), @Base.__new__(@Base).label, @view['items'] is @items))",
    "result.append((@is_same(a, b), type(a).__name__, isinstance(a, (@Point, @Stack, @Colour, @Tagged))))",
    "result.append((getattr(a, 'name', None), getattr(a, 'tag', None), getattr(a, 'strides', None)))",
    "result.append(a is @Colour.RED or a is @items or a is @table)",
    "result.append(isinstance(a, list) and any(@is_same(each, a) or @is_same(each, b) for each in a))",
    "@point.tags.append(len(@point.tags))",
    "@weights[0] += 1",
    "result.append((@point.x, list(@point.tags), @holder.config['a'], @weights.tolist(), list(@Plug.names)))",
    "result.append(type(@holder).__name__)",
    "result.append(@Late.__name__ in @Plug.names)",
)
_ENDINGS = (
    *["return result"] * 4,
    *("return result, a", "return @Pair(result, {value})", "return {value}", "return @countdown(2)"),
    *("return lambda: (result, @count)", "return @Child(len(result)).size", "raise KeyError(len(result), 'why')"),
    *("raise @Refusal('no', code=len(result))", "open('/no/such/file')", "b'\\xff'.decode()"),
)
_LOOK_AT_ALL = "def look_at_all(a, b=None):\n result = []\n {}\n return result".format(
    "\n ".join(
        each.replace("@", prefix)
        for each in _STATEMENTS
        if each.startswith("result")
        for prefix in ("", "library.", "hostly.")
    )
)
# What the host can do. It reads no variable, and sets none to what it was, by the row "Variables".
_HOST_STEPS = (
    "@scale = {number}",
    "@count = 1000 + {number}",
    "@table['a'] = -{number}",
    "@items.append({number})",
    "@Base.made = 1000 + {number}",
    "@Base.log = [{number}]",
    "@Base.size = lambda self: {number}",
    "@helper = lambda: {number} + @scale",
    "@kind_of.register(tuple, lambda value: {number})",
    "@point.x = {number}",
    "@holder.config['a'] = -{number}",
    "@point.tags.append({number})",
    "@view['more'] = [{number}]",
    "@Base.log.append({number})",
    "@holder.__class__ = @Child",
    "class Late(@Plug, name='late {number}'): pass",
)
# Only where every function names the other holders of their old values, by the row "Forgetting".
_REBINDINGS = "@table = {{'a': {number}}}", "@items = [{number}]"


@dataclass
class Step:
    """`call` names a function for the device. Without it, `source` is a statement for the host."""

    source: str
    call: str = ""
    is_sent_again: bool = True


@dataclass
class Program:
    files: dict[str, str]
    steps: list[Step] = field(default_factory=list)

    def __repr__(self):
        files = "".join(f"\n--- {name}\n{text.replace(PRELUDE, '# the prelude')}" for name, text in self.files.items())
        return files + "\n--- steps\n" + "\n".join(map(repr, self.steps))


class Generator:
    """The modules `library` and `hostly` each have the prelude, as the script has. No device can import the second."""

    def __init__(self, draw):
        self._draw = draw
        self._functions = []  # by their names in the script
        self._rebindings = self._pick([(), _REBINDINGS])

    def program(self):
        hostly = f"import os\nos.environ['ON_THE_HOST']\n{PRELUDE}"
        files = {"script": f"import library, hostly\n{PRELUDE}", "library": PRELUDE, "hostly": hostly}
        for number in range(self._draw(st.integers(2, 5))):
            home = self._pick(files)
            files[home] += self._function(f"f{number}", home)
        count = self._draw(st.integers(6, 20))
        steps = [self.step(number + 3) for number in range(count)]
        return Program(files, [*steps, Step(_LOOK_AT_ALL), Step("None", "look_at_all")])

    def step(self, number):
        match self._pick(["call", "call", "call", "host", "redefine"]):
            case "call":
                name = self._pick(self._functions)
                arguments = self._arguments()
                return Step(arguments, name, self._draw(st.booleans()))
            case "redefine":
                return Step(self._function(self._pick([f"f{each}" for each in range(2)]), "script"))
            case _:
                source = self._pick(_HOST_STEPS + self._rebindings).format(number=number)
                return Step(source.replace("@", self._prefix("script")))

    def _function(self, name, home):
        statements = self._draw(st.lists(st.sampled_from(_STATEMENTS), min_size=2, max_size=5))
        lines = [each.replace("@", self._prefix(home)) for each in statements]
        if self._rebindings:
            lines.append("view, holder")
        ending = self._pick(_ENDINGS).replace("{value}", self._value())
        lines.append(ending.replace("@", self._prefix(home)))
        self._functions.append(name if home == "script" else f"{home}.{name}")
        return f"\ndef {name}(a, b=None):\n    global count\n    result = []\n    " + "\n    ".join(lines) + "\n"

    def _arguments(self):
        """Functions here never change their arguments, by the row "Arguments"."""
        value = self._value()
        forms = (
            *(f"{value}, {self._value()}", f"(same := {value}), same", f"[same := {value}, same], b=same"),
            *("@items, @view['items']", "@table", "[@items], @items", "(ring := [1], ring.append(ring))[0], 0"),
        )
        return self._pick(forms).replace("@", self._prefix("script"))

    def _value(self, depth=2):
        if not depth or self._draw(st.booleans()):
            return self._pick(_LEAVES)
        return self._pick(_WRAPPERS).format(self._value(depth - 1), self._value(depth - 1))

    def _prefix(self, home):
        return self._pick(["", "", "library.", "hostly."]) if home == "script" else ""

    def _pick(self, choices):
        return self._draw(st.sampled_from(list(choices)))


programs = st.composite(lambda draw: Generator(draw).program())
