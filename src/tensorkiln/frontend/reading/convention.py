"""What JAX says, in a module's attributes, of how it will call the program."""

from __future__ import annotations

from typing import Any

from tensorkiln.base import hosting
from tensorkiln.base.errors import CompileError
from tensorkiln.frontend.reading.program import TOKEN, Function, Program


def read_convention(program: Program, function: Function) -> hosting.Convention:
    module, own = program.module.operation.attributes, function.mlir.attributes
    for name in ("mhlo.num_partitions", "mhlo.num_replicas"):
        if name in module and module[name].value > 1:
            raise CompileError(f"this program is for {module[name].value} devices, and tensorkiln has one")

    def listed(name: str, types: Any) -> list[tuple[bool, Any]]:
        attributes = own[name] if name in own else [{}] * len(types)
        return [(program.declared_type(x) is TOKEN, each) for x, each in zip(types, attributes, strict=True)]

    def role(attributes: Any) -> str:
        is_donated = "tf.aliasing_output" in attributes or "jax.buffer_donor" in attributes
        return hosting.DONATED if is_donated else hosting.KEPT

    def memory(attributes: Any) -> str:
        return str(attributes["mhlo.memory_kind"].value) if "mhlo.memory_kind" in attributes else "device"

    type = own["function_type"].value
    return hosting.Convention(
        module["sym_name"].value if "sym_name" in module else function.name,
        [hosting.TOKEN if is_token else role(x) for is_token, x in listed("arg_attrs", type.inputs)],
        [hosting.TOKEN if is_token else memory(x) for is_token, x in listed("res_attrs", type.results)],
    )
