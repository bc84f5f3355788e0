"""Sharding and collectives. On one device they change nothing; anything more is refused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from tensorkiln.frontend.ops.tensor import Item, Tensor, full
from tensorkiln.frontend.reading.program import Instruction
from tensorkiln.frontend.refusals import UnsupportedError
from tensorkiln.frontend.translator import Rules, Translator

RULES = Rules()

_SEVERAL_DEVICES = (
    "it needs several devices; export the function for one device, without pmap or a larger mesh"
)


def _require_one_device(translator: Translator) -> None:
    attributes = translator.program.module.operation.attributes
    for name in ("mhlo.num_partitions", "mhlo.num_replicas"):
        if name in attributes and attributes[name].value > 1:
            raise UnsupportedError(_SEVERAL_DEVICES)


def _require_whole(items: Sequence[Item], types: Sequence[Any]) -> None:
    """HLO text does not count its devices, but a shard that is not the whole tensor gives them away."""
    for x, type in zip(items, types, strict=True):
        sizes = zip(type.shape, x.shape, strict=True) if isinstance(x, Tensor) else ()
        if any(declared not in (None, size) for declared, size in sizes):
            raise UnsupportedError(_SEVERAL_DEVICES)


@RULES.add("sdy.sharding_constraint", "sdy.reshard", "sdy.propagation_barrier", "sdy.data_flow_edge")
@RULES.add("@Sharding", "@LayoutConstraint", "@annotate_device_placement", "@MoveToHost", "@MoveToDevice")
@RULES.add("@xla.sdy.FuncResultSharding", "sdy.func_data_flow_edge")
def annotation(translator: Translator, op: Instruction, *operands: Item) -> list[Any]:
    """These say where a value should live, never what it is, so they hold for any number of devices."""
    return list(operands)


@RULES.add("sdy.sharding_group")
def sharding_group(translator: Translator, op: Instruction, *operands: Item) -> list[Any]:
    return []


@RULES.add("@SPMDFullToShardShape", "@SPMDShardToFullShape")
@RULES.add("@xla.sdy.GlobalToLocalShape", "@xla.sdy.LocalToGlobalShape")
@RULES.add("sdy.all_gather", "sdy.all_reduce", "sdy.all_slice", "sdy.all_to_all", "sdy.collective_permute")
@RULES.add("sdy.reduce_scatter", "sdy.replicated_to_unreduced", "sdy.sharded_to_unreduced")
def change_of_view(translator: Translator, op: Instruction, *operands: Item) -> list[Any]:
    _require_one_device(translator)
    _require_whole(operands, op.types)
    return list(operands)


@RULES.add("sdy.manual_computation", "sdy.named_computation")
def computation(translator: Translator, op: Instruction, *operands: Tensor) -> list[Any]:
    if op.name == "sdy.manual_computation":
        _require_one_device(translator)
    _require_whole(operands, op.blocks[0].types)
    return translator.run(op.blocks[0], operands)


@RULES.add("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "cross-replica-sum")
@RULES.add("collective_broadcast", "collective_permute", "collective_reduce")
def collective(translator: Translator, op: Instruction, *operands: Tensor) -> list[Any]:
    _require_one_device(translator)
    groups = op.attribute("source_target_pairs" if op.name.endswith("permute") else "replica_groups")
    members = np.array(groups) if isinstance(groups, ir.DenseElementsAttr) else np.zeros(1)
    if members.max(initial=0) > 0:
        raise UnsupportedError(_SEVERAL_DEVICES)
    if not members.size and op.name.startswith("stablehlo.collective"):  # Nothing is sent to this device.
        return [x.like(0) for x in operands]
    return [x.to(type.dtype) for x, type in zip(operands, op.types, strict=True)]


@RULES.add("async_start")
def start(translator: Translator, op: Instruction, *operands: Item) -> list[Any]:
    """The work is done at once, so a future is its value."""
    return translator.run(op.blocks[0], operands)


@RULES.add("async_done")
def finish(translator: Translator, op: Instruction, future: Item) -> Item:
    return future


@RULES.add("partition_id", "replica_id")
def device_number(translator: Translator, op: Instruction) -> Tensor:
    _require_one_device(translator)
    return full(translator.builder, (), 0, op.dtype)


@RULES.add("infeed", "outfeed", "send", "recv")
def transfer(translator: Translator, op: Instruction, *operands: Item) -> Item:
    raise UnsupportedError(
        "it exchanges data with a host or another device; pass arguments and return results instead"
    )
