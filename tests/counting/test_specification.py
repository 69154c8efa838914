"""Every operation of the StableHLO specification has a rule."""

import re

from jax.extend.mlir.dialects import stablehlo

import cliffless

SPECIFIED = {
    each.OPERATION_NAME.removeprefix("stablehlo.")
    for each in vars(stablehlo).values()
    if isinstance(each, type) and hasattr(each, "OPERATION_NAME")
}
# In a signature, `F` is six floats, `I` six integers and `B` six booleans.
TYPES = {"F": "2x3xf32", "I": "2x3xi32", "B": "2x3xi1", "C": "2x3xcomplex<f32>", "S": "f32"}
TOKEN, QUANTISED = "!stablehlo.token", "2x3x!quant.uniform<i8:f32,0.5:1>"
ADD = """({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
  %c = stablehlo.add %a, %b : tensor<f32>
  stablehlo.return %c : tensor<f32> })"""
LESS = """({ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
  %c = stablehlo.compare LT, %a, %b : (tensor<f32>, tensor<f32>) -> tensor<i1>
  stablehlo.return %c : tensor<i1> })"""
NEGATED = """{ %n = stablehlo.negate %outer : tensor<2x3xf32>
  stablehlo.return %n : tensor<2x3xf32> }"""
GROUPS = "replica_groups = dense<[[0]]> : tensor<1x1xi64>"
PAIRS = "source_target_pairs = dense<[[0, 0]]> : tensor<1x2xi64>"
CHANNEL = (
    "channel_handle = #stablehlo.channel_handle<handle = 1, type = {}>, is_host_transfer = true"
)
NORM = "{epsilon = 1.0e-3 : f32, feature_index = 1 : i64}"
CONVOLUTION = """{dimension_numbers = #stablehlo.conv<[b, 0, f]x[0, i, o]->[b, 0, f]>,
  feature_group_count = 1 : i64, batch_group_count = 1 : i64}"""
GATHER = """dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0],
  start_index_map = [0], index_vector_dim = 1>"""
WINDOW = "window_dimensions = array<i64: 1, 3>"
FUTURE = "!stablehlo.future<tensor<2x3xf32>>"
START = f"""({{ ^bb0(%a: tensor<2x3xf32>):
  %p = "stablehlo.collective_permute"(%a) {{{PAIRS}}} : (tensor<2x3xf32>) -> tensor<2x3xf32>
  stablehlo.return %p : tensor<2x3xf32> }})"""


def family(names, signature, flops=0, transcendentals=0):
    return dict.fromkeys(names.split(), (signature, "", flops, transcendentals))


# The signature, in which `type=value` is a constant; regions and attributes; the count.
OPERATIONS = {
    **family("abs ceil floor negate sign round_nearest_afz round_nearest_even", "F -> F", 6),
    **family("add subtract multiply divide remainder maximum minimum", "F F -> F", 6),
    **family("and or xor shift_left shift_right_arithmetic shift_right_logical", "I I -> I", 6),
    **family("not popcnt count_leading_zeros", "I -> I", 6),
    **family("cbrt sqrt rsqrt sine cosine tan tanh logistic", "F -> F", 0, 6),
    **family("exponential exponential_minus_one exp2 log log_plus_one log2", "F -> F", 0, 6),
    **family("atan2 power", "F F -> F", 0, 6),
    **family("convert bitcast_convert", "F -> I", 6),
    **family("real imag", "C -> F", 6),
    **family("complex", "F F -> C", 6),
    **family("is_finite", "F -> B", 6),
    **family("clamp", "F F F -> F", 6),
    **family("fma", "F F F -> F", 12),
    **family("select", "B F F -> F", 6),
    **family("dot", "F 3x4xf32 -> 2x4xf32", 48),
    **family("reshape", "F -> 6xf32"),
    **family("optimization_barrier", "F -> F"),
    **family("dynamic_update_slice", "F 1x1xf32 i32 i32 -> F"),
    **family("partition_id replica_id", "-> ui32"),
    **family("after_all create_token", f"-> {TOKEN}"),
    **family("tuple", "F -> tuple<tensor<2x3xf32>>"),
    **family("infeed", f"{TOKEN} -> F {TOKEN}"),
    **family("outfeed", f"F {TOKEN} -> {TOKEN}"),
    **family("dynamic_reshape", "F 1xi64=6 -> 6xf32"),
    **family("dynamic_pad", "3xf32 S 1xi64=1 1xi64=1 1xi64=0 -> 5xf32"),
    **family("real_dynamic_slice", "3xf32 1xi64=0 1xi64=2 1xi64=1 -> 2xf32"),
    **family("uniform_quantize", f"F -> {QUANTISED}", 30),
    **family("uniform_dequantize", f"{QUANTISED} -> F", 18),
    "constant": ("-> F", "{value = dense<1.0> : tensor<2x3xf32>}", 0, 0),
    "iota": ("-> F", "{iota_dimension = 0 : i64}", 0, 0),
    "dynamic_iota": ("1xi64=6 -> 6xf32", "{iota_dimension = 0 : i64}", 0, 0),
    "compare": ("F F -> B", "{comparison_direction = #stablehlo<comparison_direction LT>}", 6, 0),
    "reduce_precision": ("F -> F", "{exponent_bits = 5 : i32, mantissa_bits = 2 : i32}", 6, 0),
    "broadcast": ("3xf32 -> F", "{broadcast_sizes = array<i64: 2>}", 0, 0),
    "broadcast_in_dim": ("3xf32 -> F", "{broadcast_dimensions = array<i64: 1>}", 0, 0),
    "dynamic_broadcast_in_dim": (
        "3xf32 2xi64=[2,3] -> F",
        "{broadcast_dimensions = array<i64: 1>}",
        0,
        0,
    ),
    "concatenate": ("F F -> 4x3xf32", "{dimension = 0 : i64}", 0, 0),
    "transpose": ("F -> 3x2xf32", "{permutation = array<i64: 1, 0>}", 0, 0),
    "reverse": ("F -> F", "{dimensions = array<i64: 0>}", 0, 0),
    "slice": (
        "3xf32 -> 2xf32",
        "{start_indices = array<i64: 0>, limit_indices = array<i64: 2>, strides = array<i64: 1>}",
        0,
        0,
    ),
    "dynamic_slice": ("3xf32 i32 -> 2xf32", "{slice_sizes = array<i64: 2>}", 0, 0),
    "pad": (
        "3xf32 S -> 5xf32",
        "{edge_padding_low = array<i64: 1>, edge_padding_high = array<i64: 1>,"
        " interior_padding = array<i64: 0>}",
        0,
        0,
    ),
    "gather": ("F 4x1xi32 -> 4x3xf32", f"{{{GATHER}, slice_sizes = array<i64: 1, 3>}}", 0, 0),
    "dynamic_gather": ("F 4x1xi32 2xi64=[1,3] -> 4x3xf32", f"{{{GATHER}}}", 0, 0),
    "torch_index_select": ("F 4xi32 -> 4x3xf32", "{dim = 0 : i64, batch_dims = 0 : i64}", 0, 0),
    "scatter": (
        "F 4x1xi32 4x3xf32 -> F",
        ADD + " {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1],"
        " inserted_window_dims = [0], scatter_dims_to_operand_dims = [0], index_vector_dim = 1>}",
        12,
        0,
    ),
    "get_tuple_element": ("tuple<tensor<2x3xf32>> -> F", "{index = 0 : i32}", 0, 0),
    "get_dimension_size": ("F -> i32", "{dimension = 0 : i64}", 0, 0),
    "set_dimension_size": ("F i32=2 -> F", "{dimension = 0 : i64}", 0, 0),
    "dot_general": (
        "F F -> 2x2xf32",
        "{dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1],"
        " rhs_contracting_dimensions = [1]>}",
        24,
        0,
    ),
    "einsum": ("F F -> 2x2xf32", '{einsum_config = "ik,jk->ij"}', 24, 0),
    "unary_einsum": ("F -> 3x2xf32", '{einsum_config = "ij->ji"}', 0, 0),
    "convolution": ("1x8x2xf32 3x2x4xf32 -> 1x6x4xf32", CONVOLUTION, 288, 0),
    "dynamic_conv": ("1x8x2xf32 3x2x4xf32 1x2xi64=0 -> 1x6x4xf32", CONVOLUTION, 288, 0),
    "cholesky": ("3x3xf32 -> 3x3xf32", "{lower = true}", 9, 0),
    "triangular_solve": (
        "2x2xf32 F -> F",
        "{left_side = true, lower = true, unit_diagonal = false,"
        " transpose_a = #stablehlo<transpose NO_TRANSPOSE>}",
        12,
        0,
    ),
    "fft": (
        "8xcomplex<f32> -> 8xcomplex<f32>",
        "{fft_type = #stablehlo<fft_type FFT>, fft_length = array<i64: 8>}",
        120,
        0,
    ),
    "batch_norm_inference": ("F 3xf32 3xf32 3xf32 3xf32 -> F", NORM, 24, 3),
    "batch_norm_training": ("F 3xf32 3xf32 -> F 3xf32 3xf32", NORM, 42, 3),
    "batch_norm_grad": ("F 3xf32 3xf32 3xf32 F -> F 3xf32 3xf32", NORM, 60, 3),
    "reduce": ("F S -> 2xf32", ADD + " {dimensions = array<i64: 1>}", 4, 0),
    "reduce_window": ("F S -> 2x1xf32", f"{ADD} {{{WINDOW}}}", 4, 0),
    "select_and_scatter": ("F 2x1xf32 S -> F", f"{LESS[:-1]}, {ADD[1:]} {{{WINDOW}}}", 6, 0),
    "map": ("F F -> F", ADD + " {dimensions = array<i64: 0, 1>}", 6, 0),
    "sort": ("F -> F", LESS + " {dimension = 1 : i64}", 12, 0),
    "rng": (
        "S S 1xi64=6 -> 6xf32",
        "{rng_distribution = #stablehlo<rng_distribution UNIFORM>}",
        0,
        6,
    ),
    "rng_bit_generator": (
        "2xui64 -> 2xui64 6xui32",
        "{rng_algorithm = #stablehlo<rng_algorithm THREE_FRY>}",
        0,
        6,
    ),
    "if": ("i1 -> F", f"({NEGATED}, {NEGATED})", 6, 0),
    "case": ("i32 -> F", f"({NEGATED}, {NEGATED})", 6, 0),
    "while": (
        "i32=0 -> i32",
        """({ ^bb0(%i: tensor<i32>):
          %end = stablehlo.constant dense<5> : tensor<i32>
          %go = stablehlo.compare LT, %i, %end : (tensor<i32>, tensor<i32>) -> tensor<i1>
          stablehlo.return %go : tensor<i1> }, { ^bb0(%i: tensor<i32>):
          %one = stablehlo.constant dense<1> : tensor<i32>
          %next = stablehlo.add %i, %one : tensor<i32>
          stablehlo.return %next : tensor<i32> })""",
        10,
        0,
    ),
    "composite": ("F -> F", '{name = "my.negate", decomposition = @negated}', 6, 0),
    "custom_call": ("F -> F", '{call_target_name = "Sharding"}', 0, 0),
    "all_gather": ("F -> F", f"{{all_gather_dim = 0 : i64, {GROUPS}}}", 0, 0),
    "all_reduce": ("F -> F", f"{ADD} {{{GROUPS}}}", 6, 0),
    "collective_reduce": ("F -> F", f"{ADD} {{{GROUPS}}}", 6, 0),
    "cross-replica-sum": ("F -> F", f"{{{GROUPS}}}", 6, 0),
    "reduce_scatter": ("F -> F", f"{ADD} {{scatter_dimension = 0 : i64, {GROUPS}}}", 6, 0),
    "all_to_all": (
        "F -> F",
        "{split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = 1 : i64, "
        f"{GROUPS}}}",
        0,
        0,
    ),
    "collective_broadcast": ("F -> F", f"{{{GROUPS}}}", 0, 0),
    "collective_permute": ("F -> F", f"{{{PAIRS}}}", 0, 0),
    "send": (f"F {TOKEN} -> {TOKEN}", f"{{{CHANNEL.format(2)}}}", 0, 0),
    "recv": (f"{TOKEN} -> F {TOKEN}", f"{{{CHANNEL.format(3)}}}", 0, 0),
}
PARTS_OF_OTHERS = {"return", "async_start", "async_done"}


def type_named(word):
    name = TYPES.get(word, word)
    return name if re.match("!|tuple", name) else f"tensor<{name}>"


def module_with(name, signature, rest):
    operands, results = (side.split() for side in signature.split("->"))
    arguments, lines, types = ["%outer: tensor<2x3xf32>"], [], []
    for number, (word, _, value) in enumerate(each.partition("=") for each in operands):
        types.append(type_named(word))
        if value:
            lines.append(f"%x{number} = stablehlo.constant dense<{value}> : {types[-1]}")
        else:
            arguments.append(f"%x{number}: {types[-1]}")
    given = ", ".join(f"%x{number}" for number in range(len(operands)))
    made = ", ".join(f"%y{number}" for number in range(len(results)))
    returned = ", ".join(map(type_named, results))
    lines.append(
        f'{made} = "stablehlo.{name}"({given}) {rest} : ({", ".join(types)}) -> ({returned})'
    )
    body = "\n".join(lines)
    return f"""
func.func @main({", ".join(arguments)}) -> ({returned}) {{
{body}
  return {made} : {returned}
}}
func.func private @negated(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {{
  %y = stablehlo.negate %x : tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}}"""


def test_the_table_has_every_operation():
    assert OPERATIONS.keys() >= SPECIFIED - PARTS_OF_OTHERS


def test_each_operation_is_counted():
    counted, expected = {}, {}
    for name in sorted(SPECIFIED & OPERATIONS.keys()):
        signature, rest, *figures = OPERATIONS[name]
        cost = cliffless.cost_of(module_with(name, signature, rest))
        counted[name], expected[name] = [cost.flops, cost.transcendentals, *cost.unknown], figures
    assert counted == expected


def test_an_asynchronous_operation_is_counted():
    cost = cliffless.cost_of(f"""
func.func @main(%x: tensor<2x3xf32>) -> tensor<2x3xf32> {{
  %f = "stablehlo.async_start"(%x) {START} : (tensor<2x3xf32>) -> {FUTURE}
  %y = "stablehlo.async_done"(%f) : ({FUTURE}) -> tensor<2x3xf32>
  return %y : tensor<2x3xf32>
}}""")
    assert (cost.flops, cost.bytes_accessed, cost.unknown) == (0, 48, ())
