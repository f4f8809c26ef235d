"""Find an expression in a program."""

from collections.abc import Iterator
from typing import TypeAlias

from calc.simulate.onnxruntime.program import Op, Program

# A tuple is an operator and its leading inputs. A word stands for one tensor throughout; one in capitals for a
# constant. SCALAR is any constant of one element.
Pattern: TypeAlias = "str | tuple[Pattern, ...]"
Match = dict[str, str]
SCALAR = "scalar"
COMMUTATIVE = ("Add", "Mul")


def match(program: Program, op: Op, pattern: Pattern) -> Match | None:
    """What the words stand for, if `op` computes this expression and nothing else needs its intermediate results."""
    for found, ops in _matches(program, op.outputs[0], pattern, {}, ()):
        inner = [name for each in ops if each is not op for name in each.outputs]
        if all(name not in program.outputs and program.consumers[name].keys() <= set(ops) for name in inner):
            return found
    return None


def is_scalar(program: Program, name: str) -> bool:
    return name in program.constants and set(program.known[name]) <= {1}


def _matches(
    program: Program, name: str, pattern: Pattern, found: Match, ops: tuple[Op, ...]
) -> Iterator[tuple[Match, tuple[Op, ...]]]:
    if isinstance(pattern, str):
        if pattern == SCALAR:
            if is_scalar(program, name):
                yield found, ops
        elif found.get(pattern, name) == name and (name in program.constants or not pattern.isupper()):
            yield {**found, pattern: name}, ops
        return
    kind, *operands = pattern
    op = program.producer.get(name)
    if kind == "Cast?":  # half-precision models compute their statistics in fp32
        yield from _matches(program, name, operands[0], found, ops)
        kind = "Cast"
    if op and op.kind == kind and len(op.inputs) >= len(operands):
        for inputs in (op.inputs, op.inputs[::-1]) if kind in COMMUTATIVE else (op.inputs,):
            partial = [(found, (*ops, op))]
            for operand, expected in zip(inputs, operands, strict=False):
                partial = [further for each in partial for further in _matches(program, operand, expected, *each)]
            yield from partial
