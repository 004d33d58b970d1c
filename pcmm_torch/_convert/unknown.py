"""Runs a function with no input: a stand-in takes any operation, and each branch is tried."""

import dis
import functools
import inspect
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .sealed import surveyor

_T = TypeVar("_T")

_MOST_RUNS = 48
_PATIENCE = 100  # visits to one branch, after which its answer changes, so that loops end

_FACTS = {
    "dtype": torch.float32,
    "device": torch.device("cpu"),
    "layout": torch.strided,
    **dict.fromkeys(("is_cuda", "is_meta", "is_nested", "is_sparse", "requires_grad"), False),
    "keys": tuple,
}
_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = (
    *(side + name for name in _BINARY for side in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "round"),
    *("getitem", "setitem", "call"),
)


class Run:
    """One way through a function. A branch takes the answer in `wanted`, or else its first."""

    def __init__(self, wanted: dict[Hashable, int]) -> None:
        self.taken: dict[Hashable, tuple[int, int]] = {}  # the answer, and how many there are
        self._wanted = wanted
        self._visits: Counter[Hashable] = Counter()
        # Where torch asks for a size and not for a tensor, it reads this value.
        self.unknown = torch.ones((), dtype=torch.int64, device="cpu").as_subclass(Unknown)
        vars(self.unknown)["_run"] = self

    def choose(self, branch: Hashable, answers: Sequence[_T]) -> _T:
        first, _ = self.taken.setdefault(branch, (self._wanted.get(branch, 0), len(answers)))
        self._visits[branch] += 1
        if (turn := self._visits[branch] // _PATIENCE) > len(answers):
            raise RecursionError("a loop does not end")
        return answers[(first + turn) % len(answers)]

    def call(self, function: Callable[..., Any], every: bool) -> Any:
        """Unless `every` argument is to be given, each that has a default is a branch."""
        signature = inspect.signature(function)
        given = signature.bind_partial()
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                given.arguments[name] = [self.unknown] * self.choose(name, (1, 0, 2, 3))
            elif parameter.kind is not parameter.VAR_KEYWORD:
                required = parameter.default is parameter.empty
                if required or every or self.choose(name, (False, True)):
                    given.arguments[name] = self.unknown
        return function(*given.args, **given.kwargs)


def explore(attempt: Callable[[Run], bool]) -> None:
    """Repeat `attempt`, which says if it got to the end, until each branch has had each answer."""
    queue: deque[dict[Hashable, int]] = deque([{}])
    tried: set[tuple[Hashable, int, bool]] = set()  # apart for the runs that failed
    passable: dict[Hashable, int] = {}
    for _ in range(_MOST_RUNS):
        if not queue:
            return
        run = Run(passable | queue.popleft())
        ended = attempt(run)
        before: dict[Hashable, int] = {}
        for branch, (answer, count) in run.taken.items():
            tried.add((branch, answer, ended))
            for other in range(count):
                if not tried & {(branch, other, ended), (branch, other, True)}:
                    tried.add((branch, other, ended))
                    # After a failure, the last branch is the likeliest cause.
                    (queue.append if ended else queue.appendleft)(before | {branch: other})
            before[branch] = answer
        if ended:
            passable = before | passable


def _branch() -> Hashable:
    """The place in the code that asked a question of an `Unknown`."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


class Unknown(Tensor):
    """Whatever depends on the input: a tensor, a shape, a number, a cache."""

    _run: Run

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        survey = surveyor.get()
        assert survey is not None
        return survey.call(func, args, kwargs or {})

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        if name in _FACTS:
            return _FACTS[name]
        return (
            functools.partial(_operation(name), self)
            if callable(getattr(Tensor, name, 0))
            else self
        )

    def __setattr__(self, name: str, value: object) -> None:
        _operation("__call__")(self, value)

    def __bool__(self) -> bool:
        return self._run.choose(_branch(), (False, True))

    def __contains__(self, item: object, /) -> bool:
        return self._run.choose(_branch(), (False, True))

    def __len__(self) -> int:
        return self._run.choose(_branch(), (1, 2, 3, 4))

    def __iter__(self) -> Iterator[Any]:
        """As many as the caller is about to unpack, or else one."""
        frame = sys._getframe(1)
        code, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        more = {"UNPACK_SEQUENCE": count, "UNPACK_EX": count + 1}
        return iter([self] * more.get(dis.opname[code], 1))

    def __index__(self) -> int:
        return 1

    def __int__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<unknown>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def _operation(name: str) -> Callable[..., Any]:
    def method(self: Unknown, /, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(getattr(Tensor, name, method), (), (self, *args), kwargs)

    return method


for _name in _OPERATORS:
    setattr(Unknown, f"__{_name}__", _operation(f"__{_name}__"))
