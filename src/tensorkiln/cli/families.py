"""A small program for each family of kernels, at sizes that take several blocks and leave some over."""

_ZERO = "%zero = stablehlo.constant dense<0.0> : tensor<f32>"
_ADD = """{
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %sum = stablehlo.add %a, %b : tensor<f32>
    stablehlo.return %sum : tensor<f32>
}"""
_M = "tensor<67x1001xf32>"


def _program(arguments: str, result: str, *body: str) -> str:
    """The body defines %y."""
    return "\n".join([f"func.func @main({arguments}) -> {result} {{", *body, f"return %y : {result}", "}"])


def _product(dtype: str, rows: int = 136) -> str:
    left, right = f"tensor<{rows}x264x{dtype}>", f"tensor<264x200x{dtype}>"
    result = f"tensor<{rows}x200x{'i32' if dtype == 'i8' else dtype}>"
    dot = f"stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({left}, {right}) -> {result}"
    return _program(f"%x: {left}, %w: {right}", result, f"%y = {dot}")


def _attention(dtype: str) -> str:
    operand, scores, rows = f"tensor<264x64x{dtype}>", "tensor<264x264xf32>", "tensor<264xf32>"

    def along_rows(name: str, op: str, source: str, start: str) -> str:
        reduce = f"stablehlo.reduce({source} init: {start}) applies stablehlo.{op} across dimensions = [1]"
        spread = f"stablehlo.broadcast_in_dim {name}s, dims = [0] : ({rows}) -> {scores}"
        return f"{name}s = {reduce} : ({scores}, tensor<f32>) -> {rows}\n{name} = {spread}"

    shares, dot = f"tensor<264x264x{dtype}>", "stablehlo.dot_general"
    return _program(
        f"%q: {operand}, %k: {operand}, %v: {operand}",
        operand,
        _ZERO,
        "%least = stablehlo.constant dense<0xFF800000> : tensor<f32>",
        f"%scale = stablehlo.constant dense<0.03125> : {scores}",
        f"%p = {dot} %q, %k, contracting_dims = [1] x [1] : ({operand}, {operand}) -> {scores}",
        f"%s = stablehlo.multiply %p, %scale : {scores}",
        along_rows("%top", "maximum", "%s", "%least"),
        f"%d = stablehlo.subtract %s, %top : {scores}",
        f"%e = stablehlo.exponential %d : {scores}",
        along_rows("%total", "add", "%e", "%zero"),
        f"%r = stablehlo.divide %e, %total : {scores}",
        f"%w = stablehlo.convert %r : ({scores}) -> {shares}",
        f"%y = {dot} %w, %v, contracting_dims = [1] x [0] : ({shares}, {operand}) -> {operand}",
    )


def _row_sums(name: str, operand: str) -> str:
    reduce = f"stablehlo.reduce({operand} init: %zero) applies stablehlo.add across dimensions = [1]"
    return f"{name} = {reduce} : ({_M}, tensor<f32>) -> tensor<67xf32>"


FAMILIES = {
    "map": _program(
        f"%x: {_M}, %z: {_M}", _M, f"%t = stablehlo.tanh %x : {_M}", f"%y = stablehlo.multiply %t, %z : {_M}"
    ),
    "transpose": _program(
        "%x: tensor<1001x67xf32>",
        _M,
        f"%y = stablehlo.transpose %x, dims = [1, 0] : (tensor<1001x67xf32>) -> {_M}",
    ),
    "reduce": _program(f"%x: {_M}", "tensor<67xf32>", _ZERO, _row_sums("%y", "%x")),
    "reduce in order": _program(
        f"%x: {_M}",
        "tensor<67xf32>",
        _ZERO,
        f"""%y = "stablehlo.reduce"(%x, %zero) ({{
          ^bb0(%a: tensor<f32>, %b: tensor<f32>):
            %is_zero = stablehlo.compare EQ, %b, %zero : (tensor<f32>, tensor<f32>) -> tensor<i1>
            %last = stablehlo.select %is_zero, %a, %b : tensor<i1>, tensor<f32>
            stablehlo.return %last : tensor<f32>
        }}) {{dimensions = array<i64: 1>}} : ({_M}, tensor<f32>) -> tensor<67xf32>""",
    ),
    "f32 product": _product("f32"),
    "bf16 product": _product("bf16"),
    "f16 product": _product("f16"),
    "int8 product": _product("i8"),
    "one-row product": _product("bf16", rows=1),
    "product with codes": _program(
        "%x: tensor<2x264xf32>, %codes: tensor<264x208xi8>",
        "tensor<2x208xf32>",
        "%w = stablehlo.convert %codes : (tensor<264x208xi8>) -> tensor<264x208xf32>",
        """%y = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0]
          : (tensor<2x264xf32>, tensor<264x208xf32>) -> tensor<2x208xf32>""",
    ),
    "convolution": _program(
        "%x: tensor<2x11x13x32xbf16>, %w: tensor<3x3x32x40xbf16>",
        "tensor<2x11x13x40xbf16>",
        """%y = stablehlo.convolution(%x, %w) dim_numbers = [b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f],
          window = {pad = [[1, 1], [1, 1]]} {batch_group_count = 1 : i64, feature_group_count = 1 : i64}
          : (tensor<2x11x13x32xbf16>, tensor<3x3x32x40xbf16>) -> tensor<2x11x13x40xbf16>""",
    ),
    "f32 attention": _attention("f32"),
    "bf16 attention": _attention("bf16"),
    "scan": _program(
        f"%x: {_M}",
        _M,
        _ZERO,
        f"""%y = "stablehlo.reduce_window"(%x, %zero) ({_ADD}) {{
          window_dimensions = array<i64: 1, 1001>, padding = dense<[[0, 0], [1000, 0]]> : tensor<2x2xi64>
        }} : ({_M}, tensor<f32>) -> {_M}""",
    ),
    "sort": _program(
        "%x: tensor<3x5003xi32>",
        "tensor<3x5003xi32>",
        """%y = "stablehlo.sort"(%x) ({
          ^bb0(%a: tensor<i32>, %b: tensor<i32>):
            %less = stablehlo.compare LT, %a, %b : (tensor<i32>, tensor<i32>) -> tensor<i1>
            stablehlo.return %less : tensor<i1>
        }) {dimension = 1 : i64} : (tensor<3x5003xi32>) -> tensor<3x5003xi32>""",
    ),
    "scatter": _program(
        "%x: tensor<1001x5xf32>, %places: tensor<3001x1xi32>, %updates: tensor<3001x5xf32>",
        "tensor<1001x5xf32>",
        f"""%y = "stablehlo.scatter"(%x, %places, %updates) ({_ADD}) {{
          scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [0],
            scatter_dims_to_operand_dims = [0], index_vector_dim = 1>
        }} : (tensor<1001x5xf32>, tensor<3001x1xi32>, tensor<3001x5xf32>) -> tensor<1001x5xf32>""",
    ),
    "rows": _program(
        f"%x: {_M}",
        _M,
        _ZERO,
        f"%e = stablehlo.exponential %x : {_M}",
        _row_sums("%sums", "%e"),
        f"%spread = stablehlo.broadcast_in_dim %sums, dims = [0] : (tensor<67xf32>) -> {_M}",
        f"%y = stablehlo.divide %e, %spread : {_M}",
    ),
    "loop": _program(
        f"%x: {_M}",
        _M,
        "%first = stablehlo.constant dense<0> : tensor<i32>",
        "%one = stablehlo.constant dense<1> : tensor<i32>",
        "%trips = stablehlo.constant dense<9> : tensor<i32>",
        f"""%count, %y = stablehlo.while(%trip = %first, %state = %x) : tensor<i32>, {_M}
        cond {{
          %more = stablehlo.compare LT, %trip, %trips : (tensor<i32>, tensor<i32>) -> tensor<i1>
          stablehlo.return %more : tensor<i1>
        }} do {{
          %next = stablehlo.add %trip, %one : tensor<i32>
          %turned = stablehlo.reverse %state, dims = [0, 1] : {_M}
          %sum = stablehlo.add %turned, %x : {_M}
          stablehlo.return %next, %sum : tensor<i32>, {_M}
        }}""",
    ),
}
