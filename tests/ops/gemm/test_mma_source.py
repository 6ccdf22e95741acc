"""The mma.sync GEMM where there is no GPU: the harness's checks on its source, compiled for the CPU."""

import pytest

from tests.support.routes_on_host import MARKS, assert_passes

pytestmark = MARKS


@pytest.mark.parametrize(
    ("precision", "op", "m", "n"), [("bf16", "nt", 32, 64), ("fp16", "nn", 128, 128), ("bf16", "tn", 64, 64)]
)
def test_every_edge_and_epilogue_is_within_the_bounds_of_float64(k, precision, op, m, n):
    route, given = [f"gemm_mma_{precision}_{op}_{m}x{n}"], {"op": op, "precision": precision}
    assert_passes(k, route, "gemm.boundaries", k=0, rows=[3], columns=[9], **given)
    assert_passes(k, route, "gemm.boundaries", k=265 if m > 32 else 585, rows=[m + 1], columns=[n + 7], **given)
    assert_passes(k, route, "gemm.fusions", shape=[9, 24, 8], step=5, **given)
    assert_passes(k, route, "gemm.wide_output", shapes=[[19, 7, 9]], **given)
