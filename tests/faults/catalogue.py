"""Faults to plant in a copy of the real sources, each with the check that is meant to catch it."""

from typing import NamedTuple


class Fault(NamedTuple):
    """In `file`, every `correct` becomes `faulty`. The failure's message must then contain `symptom`."""

    name: str
    file: str
    correct: str
    faulty: str
    check: str
    symptom: str
    precision: str = "bf16"


DOT, EXACT, TILE = "gemm/dot_kernel.py", "gemm/exact_kernel.py", "gemm/tile_kernel.py"
PRODUCT, SELECTION, TRANSPOSE = "gemm/product.py", "gemm/selection.py", "gemm/transpose_kernel.py"
_STORE, _LAYOUT = "    dtype: tl.constexpr = out[0]", "    tensors = a, b, bias, residual, row_counts, out"
SWEEP, SPANS, PROBLEM = "scan/sweep_kernel.py", "scan/spans_kernels.py", "scan/problem.py"

# fmt: off
FAULTS = (
    Fault("a missing tail mask", DOT,
          "padded_k = whole_vectors(k, VECTOR)", "k = whole_vectors(k, TILE_K)\n    padded_k = k",
          "gemm.boundaries", "outside its bound"),
    Fault("a write one past the end", TILE,
          _STORE, "    tl.store(out[0] + (tile[3] - 1) * out[1] + whole_vectors(columns, 8), 0.0)\n" + _STORE,
          "gemm.probe", "red zone"),
    Fault("a row left unwritten", TILE,
          "(i[:, None] < rows)", "(i[:, None] < rows - 1)",
          "gemm.probe", "got nan"),
    Fault("a reduction order that follows M", PRODUCT,
          _LAYOUT, "    if len(a) == 1:\n        a, b = a.flip(1), b.flip(1)\n" + _LAYOUT,
          "gemm.row_invariance", "differs from the same rows", "fp32"),
    Fault("a product rounded before its sum", EXACT,
          "fma(tl.load(a_term + i), tl.load(b_term + j), total)", "tl.load(a_term + i) * tl.load(b_term + j) + total",
          "gemm.cpu_twin", "differs from the CPU twin", "fp32"),
    Fault("swapped operands", PRODUCT,
          _LAYOUT, "    a, b = b, a\n" + _LAYOUT,
          "gemm.probe", "the one term"),
    Fault("beta = 0 reading out", TILE,
          "if beta != 0:", "if True:",
          "gemm.epilogue", "got nan"),
    Fault("a lost sign of zero", TILE,
          "value = alpha * total", "value = alpha * total + 0.0",
          "gemm.empty_k", "not the exact epilogue"),
    Fault("subnormals flushed", TILE,
          "value = alpha * total", "value = alpha * tl.where(tl.abs(total) < 2.0**-126, 0.0, total)",
          "gemm.special_values", "wrong class"),
    Fault("a 32-bit offset in the GEMM", DOT,
          "(i * a_stride + terms[None, :])", "(i * a_stride + terms[None, :]).to(tl.int32)",
          "gemm.far_strides", "rows of a far apart"),
    Fault("a result that changes from run to run", PRODUCT,
          _LAYOUT, "    product.runs = getattr(product, 'runs', 0) + 1\n"
          "    options = options._replace(alpha=options.alpha * (1 + product.runs * 2.0**-23))\n" + _LAYOUT,
          "gemm.repeat", "changed within", "fp32"),
    Fault("a route with other bits for a few M", SELECTION,
          "    if SLOT not in ", "    from .routes import ROUTES\n    if 42 < request.get('m', 0) < 51:\n"
          "        return next(r for r in ROUTES if r.name == 'gemm_nvidia_tf32_' + request['op'])\n"
          "    if SLOT not in ",
          "gemm.selection", "M=43 ", "fp32"),
    Fault("gelu by a sigmoid", TILE,
          "0.5 * value * (1.0 + tl.erf(value * 0.70710678))", "value / (1.0 + tl.exp(-1.702 * value))",
          "gemm.fusions", "outside its bound"),
    Fault("a rounding before the residual", TILE,
          "value + other, ", "widen(narrow(value, out[0].dtype.element_ty)) + other, ",
          "gemm.fusions", "'residual_op': 'add'"),
    Fault("a relu that loses NaN", TILE,
          "tl.where(value < 0, 0.0, value)", "tl.where(value >= 0, value, 0.0)",
          "gemm.fusions", "NaN does not pass"),
    Fault("a float32 result rounded to half", TILE,
          "tl.store(wide, value, ", "tl.store(wide, widen(narrow(value, dtype)), ",
          "gemm.wide_output", "outside its bound"),
    Fault("one bias for a whole batch", DOT,
          "bias + batch * bias_step", "bias",
          "gemm.batched", "differs from single calls"),
    Fault("a group that starts at a tile's edge", TILE,
          " + _start_of(batch, ends, m, batches) % TILE_M", "",
          "gemm.grouped", "differs from single calls"),
    Fault("a huge row count taken for none", "gemm/ends_kernel.py",
          "tl.minimum(tl.maximum(rows, 0), m)", "tl.minimum(tl.maximum(rows, 0), m) - (rows > m) * m",
          "gemm.ends", "differs from single calls"),
    Fault("a copy padded with what lay there", "gemm/copy_kernel.py",
          "tl.where(j < width, ", "tl.where(j < columns, ",
          "gemm.copying", "got nan"),
    Fault("workspaces that overlap in a remembered call", "gemm/repeats.py",
          "base + offset for", "base for",
          "gemm.remembered", "differs in a remembered call"),
    Fault("a transposition that drops a line", TRANSPOSE,
          "(i < lines))", "(i < lines - 1))",
          "gemm.transposition", "got nan", "fp32"),
    Fault("a 32-bit offset in the scan", SWEEP,
          "tokens[:, None] * stride", "(tokens[:, None] * stride).to(tl.int32)",
          "scan.far_strides", "depends on the strides"),
    Fault("a shifted argument", PROBLEM,
          "*dt.stride(), ", "*dt.stride()[1:], 0, ",
          "scan.shapes", "outside its bound"),
    Fault("a read of padding", SWEEP,
          "(columns < width)", "(columns <= width)",
          "scan.poison", "depends on what the padding holds"),
    Fault("an input overwritten", "scan/forward.py",
          "    return [", "    x.zero_()\n    return [",
          "scan.lengths", "input x"),
    Fault("state leaking across sequences", SPANS,
          "return single.to(tl.int64) + double", "return (single.to(tl.int64) + double) // 2",
          "scan.independence", "the same sequence among others"),
    Fault("another sequence's initial state", SPANS,
          "tl.where(index < initials, index, -1)", "tl.where(index < initials, tl.maximum(index - 1, 0), -1)",
          "scan.packed", "outside its bound"),
    Fault("a neighbour's NaN multiplied by zero", SWEEP,
          "_tile(own_values, values_token, j, end, ", "_tile(own_values, values_token, j, (row + 1) * length, ",
          "scan.non_finite", "of sequence 0 changed"),
    Fault("unordered boundaries sorted", PROBLEM,
          "marks = marks.contiguous()", "marks = marks.sort().values",
          "scan.bad_boundaries", "outside its bound"),
    Fault("a causal mask applied by multiplying", SWEEP,
          "tl.where(causal, scores * mix, 0.0)", "causal.to(tl.float32) * scores * mix",
          "scan.later_tokens", "depends on later tokens"),
    Fault("a carried state rounded to the input's dtype", "scan/forward.py",
          "initial=initial_states,", "initial=initial_states.to(x.dtype),",
          "scan.cut", "uncut sequence"),
    Fault("decays that cancel", "scan/routes.py",
          "MIN_LOG2_DECAY = -150.0", "MIN_LOG2_DECAY = -1e30",
          "scan.steep", "outside its bound"),
    Fault("chunk_size reaching the result", "scan/api.py",
          "    tensors = (x, dt, ", "    A = A * (1 + 1e-3 / chunk_size)\n    tensors = (x, dt, ",
          "scan.chunk_size", "depends on chunk_size"),
    Fault("a gradient through a clamped step", "scan/finish_kernel.py",
          " | (unclamped > dt_max)", "",
          "scan_backward.options", "ddt is outside its bound"),
    Fault("the final state's gradient dropped", "scan/op.py",
          "gradients[1] if ctx.return_final else None", "None",
          "scan_backward.shapes", "outside its bound"),
)
# fmt: on
