"""Where the element of a view comes from."""

from tensorkiln.ir import graph as g
from tensorkiln.ir.graph import Value
from tensorkiln.ir.index import Shape, reshape_position, total


def source_position(value: Value, position: Shape) -> Shape:
    source = value.operands[0]
    match value.op:
        case g.Broadcast(axes):
            return tuple(position[axis] for axis in axes)
        case g.Transpose(order):
            return tuple(position[order.index(axis)] for axis in range(source.rank))
        case g.Slice(starts, steps):
            return tuple(start + at * step for start, at, step in zip(starts, position, steps, strict=True))
        case g.Windows(steps, dilations):
            places = zip(position[: source.rank], steps, position[source.rank :], dilations, strict=True)
            return tuple(total((at * step, within * dilation)) for at, step, within, dilation in places)
        case g.Strided(steps):
            return (total(at * step for at, step in zip(position, steps, strict=True)),)
    return reshape_position(position, value.shape, source.shape)
