"""The compiler's view of `runtime/core/abi.h` and `simulator_abi.h`. Tests keep them in step."""

ABI_VERSION = 1

# The fields of `tk_api`, in order. A later version may only append.
IMPORTS = (
    *("allocate", "release", "workspace", "launch", "copy", "fail", "poll"),
    *("launch_kernel", "read", "record", "call_host"),
)
# What each kind of variant calls, so that an older runtime refuses only what it must.
CPU_IMPORTS = (*IMPORTS[:7], "record")
GPU_IMPORTS = tuple(name for name in IMPORTS if name not in ("launch", "record", "call_host"))

MAIN_SYMBOL = "tk_main"
SHAPES_SYMBOL = "tk_shapes"

CONTEXT_THREADS_OFFSET = 8
MOST_RANK = 64  # Of an unranked argument or result.
ALIGNMENT = 64  # Of the constants, and of all memory that the runtime hands out.

STATUS_INVALID_ARGUMENT = 1

LAUNCH_FIELDS = 12  # `tk_launch` is this many 64-bit integers.

# The fields of `tk_simulated_thread`, eight bytes each.
SIMULATED_THREAD = (
    *("thread_x", "thread_y", "thread_z", "block_x", "block_y", "block_z"),
    *("shared", "barrier", "shuffle", "access"),
)
ACCESS_READ, ACCESS_WRITE, ACCESS_ATOMIC = range(3)


def entry_symbol(symbol: str, entry: int) -> str:
    return f"{symbol}_{entry}" if entry else symbol
