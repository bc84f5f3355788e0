"""Plans as native code: for each, the two functions of the runtime ABI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln.base import abi
from tensorkiln.base.hosting import TOKEN, Failure, Site
from tensorkiln.codegen.broadcasting import call_broadcast
from tensorkiln.codegen.runtime_calls import call_runtime, emit_size, leave_if
from tensorkiln.codegen.writer import Function, Module, Prologue
from tensorkiln.ir.broadcasting import Broadcasting
from tensorkiln.ir.index import Atom, Index, Symbol
from tensorkiln.ir.plan import Copy, HostCall, Launch, Place, Plan, Space, Step, Switch, While, walk_steps

_INLINE_COPY_BYTES = 256
_TRIPS_BETWEEN_POLLS = 16
# Longer runs of steps go into functions of their own, which keeps LLVM's time linear.
_STEPS_IN_FUNCTION = 64
_ATTRIBUTES = "nounwind noinline"
_PARAMETERS = "ptr %context, ptr %buffers, ptr %sizes, ptr %constants"


def emit_host(
    plans: Sequence[Plan], symbols: Mapping[str, str], launchers: Mapping[str, str] | None = None
) -> str:
    """`symbols` gives each kernel's function, by fingerprint.

    With `launchers`, the text of each of those functions, the program is for a GPU.
    """
    module = Module()
    for number, plan in enumerate(plans):
        _emit_entry(module, number, plan, symbols, _Steps if launchers is None else _GpuSteps)
    module.definitions.update(launchers or {})
    return module.text()


def _emit_entry(
    module: Module, number: int, plan: Plan, symbols: Mapping[str, str], kind: type[_Steps]
) -> None:
    shapes, name = (abi.entry_symbol(x, number) for x in (abi.SHAPES_SYMBOL, abi.MAIN_SYMBOL))
    f, parameters = Function(module), _PARAMETERS
    if plan.broadcasting is None:
        _emit_shapes(module, shapes, plan)
    else:
        _emit_broadcast_shapes(module, shapes, plan.broadcasting, plan.sizes)
        f.do(f"%sizes = alloca [{plan.sizes} x i64]")
        call_broadcast(f, plan.broadcasting, "%sizes", "null")
        parameters = _PARAMETERS.replace("%sizes", "%given")
    main = kind(f, plan, symbols, {})
    if plan.arena_bytes == 0:
        f.do("%arena = getelementptr i8, ptr null, i64 0")
    else:
        arena = call_runtime(f, "allocate", "ptr", f"i64 {main.size(plan.arena_bytes)}")
        f.do(f"%arena = getelementptr i8, ptr {arena}, i64 0")
        leave_if(f, f.let("icmp eq ptr %arena, null"), "refused")
    main.steps(plan.steps)
    for label, status in ((None, 0), ("failed", 1)):
        if label:
            f.begin(label)
        if plan.arena_bytes != 0:
            call_runtime(f, "release", "void", "ptr %arena")
        f.do(f"ret i32 {status}")
    f.begin("refused")
    f.do("ret i32 1")
    f.define(name, f"i32 @{name}({parameters}) {_ATTRIBUTES}")


def _load_sizes(f: Function, count: int) -> dict[Atom, str]:
    return {
        Symbol(n): f.let(f"load i64, ptr {f.let(f'getelementptr i64, ptr %sizes, i64 {n}')}")
        for n in range(count)
    }


def _emit_shapes(module: Module, name: str, plan: Plan) -> None:
    f = Function(module)
    values = f.let(f"alloca [{max((len(check.values) for check in plan.checks), default=0)} x i64]")
    symbols = _load_sizes(f, plan.sizes)
    for check in plan.checks:
        broken, kept = f.fresh("broken"), f.fresh("kept")
        is_broken = f.let(f"icmp slt i64 {emit_size(f, check.holds, symbols)}, 0")
        f.do(f"br i1 {is_broken}, label %{broken}, label %{kept}")
        f.begin(broken)
        _store_sizes(f, values, check.values, symbols)
        _fail(f, check.message, values, len(check.values))
        f.do("ret i32 1")
        f.begin(kept)
    _store_sizes(f, "%result_sizes", plan.result_sizes, symbols)
    f.do("ret i32 0")
    f.define(name, f"i32 @{name}(ptr %context, ptr %sizes, ptr %result_sizes) nounwind")


def _fail(f: Function, message: str, values: str, count: int) -> None:
    name = f"message{len(f.module.definitions)}"
    # The message is the program's own text, so every byte of it is escaped.
    data = message.encode(errors="replace").replace(b"\0", b" ") + b"\0"
    escaped = "".join(f"\\{byte:02X}" for byte in data)
    f.module.definitions[name] = f'@{name} = private constant [{len(data)} x i8] c"{escaped}"'
    call_runtime(
        f,
        "fail",
        "void",
        f"i32 {abi.STATUS_INVALID_ARGUMENT}",
        f"ptr @{name}",
        f"ptr {values}",
        f"i64 {count}",
    )


def _emit_broadcast_shapes(module: Module, name: str, program: Broadcasting, sizes: int) -> None:
    f = Function(module)
    symbols = f.let(f"alloca [{sizes} x i64]")
    call_broadcast(f, program, "null", "%result_sizes")
    call_broadcast(f, program, symbols, "null")  # Only to learn whether a version fits.
    f.do("ret i32 0")
    f.begin("refused")
    f.do("ret i32 1")
    f.define(name, f"i32 @{name}(ptr %context, ptr %given, ptr %result_sizes) nounwind")


def _store_sizes(f: Function, array: str, sizes: Sequence[Index], symbols: Mapping[Atom, str]) -> None:
    for number, size in enumerate(sizes):
        slot = f.let(f"getelementptr i64, ptr {array}, i64 {number}")
        f.do(f"store i64 {emit_size(f, size, symbols)}, ptr {slot}")


def _length(steps: Sequence[Step[Place]]) -> int:
    return sum(1 for _ in walk_steps(steps))


def _runs(steps: Sequence[Step[Place]]) -> list[list[Step[Place]]]:
    """Each fits in one function, counting the steps inside loops and branches, or else is a single step."""
    runs: list[list[Step[Place]]] = []
    room = 0
    for step in steps:
        if (length := _length([step])) > room:
            runs.append([])
            room = _STEPS_IN_FUNCTION
        runs[-1].append(step)
        room -= length
    return runs


class _Steps:
    """Writes steps into one function. On an error they branch to `failed`."""

    def __init__(self, f: Function, plan: Plan, symbols: Mapping[str, str], moved: dict[Place, str]) -> None:
        self.f = f
        self.plan = plan
        self.symbols = symbols
        self.sizes = _load_sizes(f, plan.sizes)
        self.prologue = Prologue(f)  # Offsets in the arena are long sums, which share most of their terms.
        self.moved = moved  # The addresses of the places that enclosing loops exchange.

    def size(self, index: Index) -> str:
        return emit_size(self.prologue, index, self.sizes)

    def address(self, place: Place) -> str:
        f = self.f
        if place in self.moved:
            return self.moved[place]
        if place.space in (Space.ARGUMENT, Space.RESULT):
            number = place.at + (self.plan.arguments if place.space is Space.RESULT else 0)
            return f.let(f"load ptr, ptr {f.let(f'getelementptr ptr, ptr %buffers, i64 {number}')}")
        base = "%constants" if place.space is Space.CONSTANT else "%arena"
        return f.let(f"getelementptr i8, ptr {base}, i64 {self.size(place.at)}")

    def steps(self, steps: Sequence[Step[Place]]) -> None:
        if len(runs := _runs(steps)) > 1:
            for run in runs:
                self._outline(run)
            return
        for step in steps:
            if isinstance(step, Launch):
                self._launch(step)
            elif isinstance(step, HostCall):
                if isinstance(step.site, Site):
                    self._call_host(step, step.site)
                else:
                    self._give_up(step, step.site)
            elif isinstance(step, Copy):
                self._copy(self.address(step.to), self.address(step.source), step.nbytes)
            elif isinstance(step, While):
                self._while(step)
            else:
                self._switch(step)

    def _fail_unless_zero(self, status: str) -> None:
        leave_if(self.f, self.f.let(f"icmp ne i32 {status}, 0"), "failed")

    def _outline(self, steps: Sequence[Step[Place]]) -> None:
        module = self.f.module
        name = f"steps{len(module.definitions)}"
        module.definitions[name] = ""
        moved = {place: f"%moved{number}" for number, place in enumerate(self.moved)}
        part = type(self)(Function(module), self.plan, self.symbols, moved)
        part.steps(steps)
        part.f.do("ret i32 0")
        part.f.begin("failed")
        part.f.do("ret i32 1")
        formal, actual = (
            ", ".join([_PARAMETERS, "ptr %arena", *(f"ptr {x}" for x in each.values())])
            for each in (moved, self.moved)
        )
        part.f.define(name, f"internal i32 @{name}({formal}) {_ATTRIBUTES}")
        self._fail_unless_zero(self.f.let(f"call i32 @{name}({actual})"))

    def _launch(self, step: Launch[Place]) -> None:
        name = self.symbols[step.kernel.fingerprint]
        buffers = [f"ptr {self.address(place)}" for place in (*step.inputs, *step.outputs)]
        arguments = ["ptr %context", *buffers, *(f"i64 {self.size(size)}" for size in step.sizes)]
        types = ", ".join(argument[:3] for argument in arguments)
        self.f.module.definitions[name] = f"declare hidden i32 @{name}({types})"
        self._fail_unless_zero(self.f.let(f"call i32 @{name}({', '.join(arguments)})"))
        self._record(step)

    def _record(self, step: Launch[Place]) -> None:
        # Always called: a branch around it would double the time that LLVM takes over the host program.
        number = self.plan.launch_numbers[step.kernel.fingerprint, step.sizes]
        call_runtime(self.f, "record", "void", f"i64 {number}")

    def _give_up(self, step: HostCall[Place], failure: Failure) -> None:
        f, values = self.f, self.f.fresh("%values")
        f.lines.insert(1, f"  {values} = alloca [{len(step.inputs)} x i64]")
        for position, place in enumerate(step.inputs):
            slot = f.let(f"getelementptr i64, ptr {values}, i64 {position}")
            f.do(f"store i64 {self._read('i64', place)}, ptr {slot}")
        _fail(f, failure.message, values, len(step.inputs))
        self._fail_unless_zero("1")

    def _call_host(self, step: HostCall[Place], site: Site) -> None:
        f, buffers, number = self.f, self.f.fresh("%arrays"), self.plan.sites[site]
        parts = (step.inputs, site.operands), (step.outputs, site.results)
        places = [x for own, listed in parts for x in own[: sum(type != TOKEN for type, _ in listed)]]
        f.lines.insert(1, f"  {buffers} = alloca [{len(places)} x ptr]")
        for position, place in enumerate(places):
            slot = f.let(f"getelementptr ptr, ptr {buffers}, i64 {position}")
            f.do(f"store ptr {self.address(place)}, ptr {slot}")
        self._fail_unless_zero(call_runtime(f, "call_host", "i32", f"i64 {number}", f"ptr {buffers}"))
        call_runtime(f, "record", "void", f"i64 {len(self.plan.launch_numbers) + number}")

    def _copy(self, to: str, source: str, nbytes: Index) -> None:
        if isinstance(nbytes, int) and nbytes <= _INLINE_COPY_BYTES:
            self.f.intrinsic(
                "memcpy.inline.p0.p0.i64", "void", f"ptr {to}", f"ptr {source}", f"i64 {nbytes}", "i1 false"
            )
        else:
            call_runtime(self.f, "copy", "void", f"ptr {to}", f"ptr {source}", f"i64 {self.size(nbytes)}")

    def _read(self, type: str, place: Place) -> str:
        return self.f.let(f"load {type}, ptr {self.address(place)}")

    def _while(self, step: While[Place]) -> None:
        f, outer = self.f, self.moved
        pairs = [(copy.to, copy.source) for copy in step.exchanges]
        homes = {place: self.address(place) for pair in pairs for place in pair}
        head, body, poll, latch, after = (
            f.fresh(name) for name in ("head", "body", "poll", "latch", "after")
        )
        trip, following = f.fresh("%trip"), f.fresh("%trip")
        current = {place: f.fresh("%address") for place in homes}
        before = f.block
        f.do(f"br label %{head}")
        f.begin(head)
        f.do(f"{trip} = phi i64 [0, %{before}], [{following}, %{latch}]")
        for place, other in (*pairs, *(pair[::-1] for pair in pairs)):
            f.do(f"{current[place]} = phi ptr [{homes[place]}, %{before}], [{current[other]}, %{latch}]")
        self.moved = {**outer, **current}
        self.steps(step.condition)
        if step.predicate is None:
            goes_on = f.let(f"icmp slt i64 {trip}, {self.size(step.trips or 0)}")
        else:
            goes_on = f.let(f"icmp ne i8 {self._read('i8', step.predicate)}, 0")
        f.do(f"br i1 {goes_on}, label %{body}, label %{after}")
        f.begin(body)
        self.steps(step.body)
        f.do(f"{following} = add i64 {trip}, 1")
        is_due = f.let(f"icmp eq i64 {f.let(f'and i64 {following}, {_TRIPS_BETWEEN_POLLS - 1}')}, 0")
        f.do(f"br i1 {is_due}, label %{poll}, label %{latch}")
        f.begin(poll)
        self._fail_unless_zero(call_runtime(f, "poll", "i32"))
        f.do(f"br label %{latch}")
        f.begin(latch)
        f.do(f"br label %{head}")
        f.begin(after)
        self.moved = outer
        for copy in step.exchanges:
            self._copy(homes[copy.to], current[copy.to], copy.nbytes)

    def _switch(self, step: Switch[Place]) -> None:
        f = self.f
        labels, after = [f.fresh("branch") for _ in step.branches], f.fresh("after")
        cases = " ".join(f"i32 {number}, label %{label}" for number, label in enumerate(labels[:-1]))
        if step.selector.space is Space.SIZE:
            selector = f.let(f"trunc i64 {self.size(step.selector.at)} to i32")
        else:
            selector = self._read("i32", step.selector)
        f.do(f"switch i32 {selector}, label %{labels[-1]} [{cases}]")
        is_long = _length([step]) > _STEPS_IN_FUNCTION
        for label, branch in zip(labels, step.branches, strict=True):
            f.begin(label)
            (self._outline if is_long else self.steps)(branch)
            f.do(f"br label %{after}")
        f.begin(after)


class _GpuSteps(_Steps):
    """Buffers are device memory, which only the runtime can reach."""

    def _record(self, step: Launch[Place]) -> None:
        """A launch returns before its kernel has run, so there is nothing to time."""

    def _copy(self, to: str, source: str, nbytes: Index) -> None:
        call_runtime(self.f, "copy", "void", f"ptr {to}", f"ptr {source}", f"i64 {self.size(nbytes)}")

    def _read(self, type: str, place: Place) -> str:
        f, slot = self.f, self.f.fresh("%read")
        f.lines.insert(1, f"  {slot} = alloca {type}")
        arguments = f"ptr {slot}", f"ptr {self.address(place)}", f"i64 {int(type[1:]) // 8}"
        self._fail_unless_zero(call_runtime(f, "read", "i32", *arguments))
        return f.let(f"load {type}, ptr {slot}")
