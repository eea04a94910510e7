"""Array arithmetic that writes LLVM instructions, and their compilation for this CPU.

A whole block is one vector, which LLVM spreads over whatever registers the CPU has, so nothing depends on a compiler
seeing how to vectorise a loop. No instruction allows fast math, so every CPU computes the same bits.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

from llvmlite import binding, ir

HALF, FLOAT = ir.HalfType(), ir.FloatType()
BYTE, SHORT, INT, LONG = (ir.IntType(bits) for bits in (8, 16, 32, 64))

Operand: TypeAlias = "Vector | float | Sequence[float]"

_shared_scalar = cache(ir.Constant)


def _constant(element: ir.Type, numbers: Iterable[float]) -> ir.Constant:
    """Equal lanes share one object. Python would keep the memory of so many small ones, which is 2 MB for a codec."""
    lanes = [_shared_scalar(element, number) for number in numbers]
    return ir.Constant(ir.VectorType(element, len(lanes)), lanes)


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Vector", Operand], "Vector"]:
    def apply(self: "Vector", other: Operand) -> "Vector":
        instruction = getattr(self.builder, on_floats if self.element == FLOAT else on_integers)
        return self._with(instruction(self.value, self.like(other).value))

    return apply


def _comparison(sign: str) -> Callable[["Vector", Operand], "Vector"]:
    def apply(self: "Vector", other: Operand) -> "Vector":
        instruction = self.builder.fcmp_ordered if self.element == FLOAT else self.builder.icmp_signed
        return self._with(instruction(sign, self.value, self.like(other).value))

    return apply


class Vector:
    """Lanes of one type. A right operand may also be a number, a list of numbers or a vector of one lane."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value, self.element = builder, value, value.type.element

    __add__, __sub__, __mul__ = _operator("add", "fadd"), _operator("sub", "fsub"), _operator("mul", "fmul")
    __truediv__, __lshift__, __rshift__ = _operator("sdiv", "fdiv"), _operator("shl"), _operator("lshr")
    __and__, __or__ = _operator("and_"), _operator("or_")
    __lt__, __gt__, __ge__ = _comparison("<"), _comparison(">"), _comparison(">=")

    def __len__(self) -> int:
        return int(self.value.type.count)

    def __abs__(self) -> "Vector":
        return (self.view(INT) & 0x7FFFFFFF).view(FLOAT)

    def like(self, other: Operand) -> "Vector":
        if isinstance(other, Vector):
            return other if len(other) == len(self) else other.take([0] * len(self))
        if isinstance(other, Sequence):
            return self._with(_constant(self.element, other))
        return self._with(ir.Constant(self.value.type, other))

    def take(self, lanes: Iterable[int], then: "Vector | None" = None) -> "Vector":
        """The given lanes of this vector, whose numbering goes on into `then`."""
        return self._with(self.builder.shuffle_vector(self.value, (then or self).value, _constant(INT, lanes)))

    def halves(self) -> tuple["Vector", "Vector"]:
        return self.take(range(len(self) // 2)), self.take(range(len(self) // 2, len(self)))

    def followed_by(self, other: "Vector") -> "Vector":
        return self.take(range(2 * len(self)), other)

    def reduce(self, combine: Callable[["Vector", "Vector"], "Vector"]) -> "Vector":
        return self if len(self) == 1 else combine(*self.halves()).reduce(combine)

    def sum(self) -> "Vector":
        return self.reduce(Vector.__add__)

    def where(self, condition: "Vector", otherwise: Operand) -> "Vector":
        chosen = condition.take([0] * len(self)) if len(condition) == 1 else condition
        return self._with(self.builder.select(chosen.value, self.value, self.like(otherwise).value))

    def at_least(self, other: Operand) -> "Vector":
        """A NaN becomes `other`."""
        return self.where(self > other, other)

    def at_most(self, other: Operand) -> "Vector":
        return self.where(self < other, other)

    def view(self, element: ir.Type) -> "Vector":
        return self.convert("bitcast", element)

    def convert(self, instruction: str, element: ir.Type) -> "Vector":
        return self._with(getattr(self.builder, instruction)(self.value, ir.VectorType(element, len(self))))

    def _with(self, value: ir.Value) -> "Vector":
        return Vector(self.builder, value)


class Address:
    """A 64-bit integer that points at memory of any alignment. Offsets are in bytes."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value

    def __add__(self, offset: int) -> "Address":
        return Address(self.builder, self.builder.add(self.value, LONG(offset)))

    def row(self, index: ir.Value, row_bytes: ir.Value) -> "Address":
        return Address(self.builder, self.builder.add(self.value, self.builder.mul(index, row_bytes)))

    def load(self, element: ir.Type, lanes: int) -> Vector:
        return Vector(self.builder, self.builder.load(self._pointer(), typ=ir.VectorType(element, lanes), align=1))

    def store(self, vector: Vector) -> None:
        self.builder.store(vector.value, self._pointer(), align=1)

    def prefetch(self, num_bytes: int) -> None:
        """Never faults, wherever it points."""
        signature = ir.FunctionType(ir.VoidType(), [ir.PointerType(), INT, INT, INT])
        prefetch = self.builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=signature)
        for offset in range(0, num_bytes, 64):
            self.builder.call(prefetch, [(self + offset)._pointer(), INT(0), INT(3), INT(1)])

    def _pointer(self) -> ir.Value:
        return self.builder.inttoptr(self.value, ir.PointerType())


class Processor(NamedTuple):
    """As LLVM names it."""

    triple: str
    name: str
    features: str = ""

    @classmethod
    def of_this_machine(cls) -> "Processor":
        return cls(binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())

    @property
    def converts_halves(self) -> bool:
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


class Function:
    """A function of 64-bit integers that returns nothing."""

    def __init__(self, num_arguments: int) -> None:
        self._function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [LONG] * num_arguments), "kernel")
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self.arguments = self._function.args

    def address(self, value: ir.Value) -> Address:
        return Address(self.builder, value)

    def full(self, element: ir.Type, lanes: int, number: float) -> Vector:
        return Vector(self.builder, ir.Constant(ir.VectorType(element, lanes), number))

    def fold(self, count: ir.Value, start: Vector, step: Callable[[Vector, ir.Value], Vector]) -> Vector:
        """`for index in range(count): start = step(start, index)`, when the function runs."""
        builder, before = self.builder, self.builder.block
        test, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index, carried = builder.phi(LONG), builder.phi(start.value.type)
        index.add_incoming(LONG(0), before)
        carried.add_incoming(start.value, before)
        builder.cbranch(builder.icmp_signed("<", index, count), body, after)
        builder.position_at_end(body)
        carried.add_incoming(step(Vector(builder, carried), index).value, builder.block)
        index.add_incoming(builder.add(index, LONG(1)), builder.block)
        builder.branch(test)
        builder.position_at_end(after)
        return Vector(builder, carried)

    def compile(self, processor: Processor) -> Any:
        """Ends the function, and returns it as a callable that releases the GIL."""
        self.builder.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(processor.triple)
        new_machine = partial(target.create_target_machine, processor.name, processor.features, jit=True)
        # An engine that compiled the code itself would keep all of the compiler's data.
        with (
            binding.create_context() as context,
            binding.parse_assembly(str(self.builder.module), context) as module,
            new_machine() as machine,
        ):
            code = binding.ObjectFileRef.from_data(machine.emit_object(module))
        engine = binding.create_mcjit_compiler(binding.parse_assembly(""), new_machine())
        engine.add_object_file(code)
        engine.finalize_object()
        address = engine.get_function_address(self._function.name)
        engine.detach()  # The code is never freed, since a thread may be in it even as Python exits.
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(self.arguments))(address)
