"""All that we use of jaxlib's private modules. If one is renamed, these fail rather than guess."""

import importlib
from typing import Any

from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import stablehlo


def register_dialects(registry: Any) -> None:
    _jax_mlir_ext.register_dialects(registry)


def hlo_to_stablehlo(text: str) -> bytes:
    runtime = importlib.import_module("jaxlib._jax")
    # Newer versions have moved the parser.
    home = runtime if hasattr(runtime, "hlo_module_from_text") else importlib.import_module("jaxlib._hlo")
    module = home.hlo_module_from_text(text)
    return bytes(runtime.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto()))


def foreign_handlers(target: str) -> dict[str, Any]:
    """What was registered under that name for the CPU: a capsule for each stage that it has."""
    client = importlib.import_module("jaxlib.xla_client")
    if target.startswith("lapack_"):
        importlib.import_module("jaxlib.cpu._lapack").initialize()
    # Registrations wait here until XLA's CPU client starts. Its own list leaves out the stage "instantiate".
    waiting = client._custom_callback.get("Host", ())
    found = next((handler for name, handler, is_typed, _ in waiting if name == target and is_typed), None)
    if found is None:
        found = client.custom_call_targets("Host").get(target)
        return found if isinstance(found, dict) else {}
    return found if isinstance(found, dict) else {"execute": found}


def load_plugin(name: str, version: str, table: object) -> None:
    client = importlib.import_module("jaxlib.xla_client")
    client.load_pjrt_plugin_with_c_api(name, table)
    client.initialize_pjrt_plugin(name)
    # jaxlib copies a DLPack tensor in a way that it cannot ask of a plug-in. A copy of a view is as good.
    runtime: Any = importlib.import_module("jaxlib._jax")
    take = runtime.dlpack_managed_tensor_to_buffer

    def take_or_copy(tensor: Any, device: Any, stream: Any, copy: bool | None = None, *rest: Any) -> Any:
        if copy and device.client.platform_version.endswith(version):
            return take(tensor, device, stream, None, *rest).copy()
        return take(tensor, device, stream, copy, *rest)

    runtime.dlpack_managed_tensor_to_buffer = take_or_copy


def start_client(name: str) -> Any:
    return importlib.import_module("jaxlib.xla_client").make_c_api_client(name, {}, None)


def stablehlo_version() -> tuple[int, ...]:
    return tuple(map(int, stablehlo.get_current_version().split(".")))
