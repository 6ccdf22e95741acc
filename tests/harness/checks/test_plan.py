"""Plans, and the bookkeeping of a running case. Nothing here launches a kernel."""

import json
import pickle
import re

import pytest
import torch

from ssd_qualify.checks import CHECKS, K_CASES, SUITES, TAIL_CASES, Case, Options, plan
from ssd_qualify.checks.draws import Draws
from ssd_qualify.checks.formats import checksum
from ssd_qualify.checks.gemm.features import changes
from ssd_qualify.checks.memory import Guard
from ssd_qualify.checks.trial import Failure, Tolerance, Trial

CPU = torch.device("cpu")


def route(name, slots, tile=None, targets=("sm_90a",), **admits):
    return {
        "name": name,
        "slots": slots,
        "admits": admits,
        "tile": tile or {},
        "targets": targets,
        "twin_on": () if "sm_90a" in targets else ("sm_90a",),
        "language": "triton",
        "family": "portable",
        "scales_state": admits.get("dtype") == "fp16",
    }


GEMM, TILE = ["gemm.product"], {"m": 128, "n": 128, "k": 64}
LANES, TAILS = {"lanes": 4, "columns": 512}, {"channels": 1024, "offsets": 256}
TABLE = [
    route("skinny", GEMM, {**TILE, "m": 16}, dtype="bf16", op="nt", precision="exact", max_m=16),
    route("wide", GEMM, TILE, dtype="bf16", op="nt", precision="exact"),
    route("twin", GEMM, TILE, ["gfx942"], dtype="bf16", op="nt", precision="exact"),
    route("exact", GEMM, TILE, dtype="fp32", precision="exact"),
    route("tf32", GEMM, TILE, dtype="fp32", op="nn", precision="tf32"),
    route("transpose", ["gemm.transpose"], {"side": 64}, dtype="fp32"),
    route("copy", ["gemm.copy"], {"rows": 16, "columns": 128}),
    route("ends", ["gemm.ends"], {"groups": 256}),
    route("other_sweep", ["scan.forward"], {"tokens": 64}, ["gfx942"], dtype="bf16", max_dstate=64),
    route("sweep", ["scan.forward", "scan_backward.states"], {"tokens": 64}, dtype="fp16", max_dstate=64),
    route("lookahead", ["scan.lookahead", "scan_backward.reverse_lookahead"], {"tokens": 64}, dtype="fp16"),
    route("conv", ["conv.forward", "conv_backward.tokens", "conv_update.pieces"], dtype="bf16", max_width=4),
    route("wide_conv", ["conv.forward", "conv_backward.tokens", "conv_update.pieces"], max_width=8),
    route("update", ["state_update.token"], {"elements": 2048}, dtype="fp32", quads=True, max_dstate=256),
    route("norm", ["norm.forward", "norm_backward.rows"], {"lanes": 4, "columns": 512}, dtype="bf16", span="narrow"),
    route("add", ["residual_norm.forward", "residual_norm_backward.rows"], LANES, dtype="bf16", span="narrow"),
    route("tails", ["varlen_states.gather", "varlen_states_backward.scatter"], TAILS, dtype="bf16"),
    route("attend", ["attention.forward", "attention_backward.keys"], {"rows": 64, "piece": 1024}, dtype="bf16"),
    route("paged", ["paged_conv.pieces", "paged_decode.pieces", "paged_prefill.move"], {"channels": 8}, dtype="bf16"),
    *(route(name, ["conv2d.product", "conv2d_backward.input"], TILE, dtype="bf16") for name in ("image", "images")),
    route("filters", ["conv2d_backward.filters"], TILE, dtype="bf16"),
    route("paged_plan", ["paged_prefill.plan"]),
    route("moments", ["norm.moments"], {"columns": 4096}),
    route("step", ["stream.step"], dtype="bf16", max_dstate=128),
    route("pieces", ["stream.plan"]),
    route("offsets", ["scan.spans_from_offsets"]),
    route("labels", ["scan.spans_from_labels"]),
    route("projections", ["scan_backward.projections"], {"tokens": 256}, dtype="fp16"),
    route("scatter", ["stream.scatter"]),
    route("gate", ["rowwise.activation", "rowwise_backward.activation"], {"rows": 4, "columns": 256}, dtype="bf16"),
    route("groups", ["gemm_backward.groups"], TILE, dtype="bf16"),
    route("scaled", ["scaled_gemm.product"], TILE, dtype="bf16"),
    route("other_scaled", ["scaled_gemm.product"], {**TILE, "n": 256}, dtype="bf16", scaling="blocks"),
    route("quantize", ["quantize.blocks"], kind="lines", dtype="bf16"),
    route("squares", ["quantize.blocks"], kind="squares"),
    route("normed", ["quantized_rmsnorm.rows"], dtype="bf16", span="narrow"),
    route("finish", ["scan_backward.finish"], {"tokens": 256}),
]


def cases_of(name=None, check=None, **options):
    cases = plan(TABLE, "sm_90a", Options(**options))
    return [case for case in cases if name in (None, case.route) and check in (None, case.check)]


@pytest.mark.parametrize("suite", SUITES)
def test_every_suite_reaches_every_route_with_cases_that_can_travel(suite):
    cases = cases_of(suite=suite)
    assert {case.route for case in cases} == {entry["name"] for entry in TABLE}
    assert len({case.id for case in cases}) == len(cases)
    assert all(re.fullmatch(r"[\w.:-]+", case.id) for case in cases)
    assert all(json.loads(json.dumps(case.params)) == case.params for case in cases)
    assert pickle.loads(pickle.dumps(cases)) == cases == cases_of(suite=suite)


def test_the_full_suite_uses_every_check():
    assert {case.check for case in cases_of()} == {name for name in CHECKS if not name.endswith((".races", ".tiles"))}


def test_every_check_is_described_by_whole_sentences():
    assert [name for name, text in CHECKS.items() if not re.fullmatch(r"[A-Z]\S*( \S+){4,}\.", text)] == []


def test_each_depth_meets_every_tail_and_every_pair_of_tails_is_met():
    cases = cases_of("wide", "gemm.boundaries")
    assert tuple(case.params["k"] for case in cases) == K_CASES
    assert all(set(TAIL_CASES) <= set(case.params[side]) for case in cases for side in ("rows", "columns"))
    pairs = {pair for case in cases for pair in zip(case.params["rows"], case.params["columns"], strict=True)}
    assert {(m + tile, n + tile) for m in TAIL_CASES for n in TAIL_CASES for tile in (0, 128)} <= pairs


def test_cases_stay_within_what_a_route_admits():
    assert max(m for case in cases_of("skinny", "gemm.boundaries") for m in case.params["rows"]) == 16
    assert {case.params["op"] for case in cases_of("exact", "gemm.boundaries")} == {"nn", "tn", "nt"}
    specs = [{**c.params["base"], **v} for c in cases_of("sweep") for v in c.params.get("variants", [{}])]
    assert max(spec["dstate"] for spec in specs) == 64


def test_only_routes_that_can_be_selected_must_agree():
    peers = {case.route: set(case.params["peers"]) for case in cases_of(check="gemm.agreement")}
    assert peers == {"skinny": {"wide"}, "wide": {"skinny"}}


def test_options_narrow_the_plan():
    assert {case.route for case in cases_of(precisions=("tf32",))} == {"tf32"}
    assert {case.route for case in cases_of(ops=("scan_backward",))} == {"sweep", "lookahead", "projections", "finish"}
    (case,) = cases_of("wide", "gemm.boundaries", k_cases=(5, 5), tail_cases=(3,))
    assert (case.params["k"], case.params["rows"]) == (5, [131, 3])
    assert [case.params["count"] for case in cases_of("wide", "gemm.repeat")] == [100]
    assert [case.params["count"] for case in cases_of("wide", "gemm.repeat", repeat=7)] == [7]


def test_a_large_state_is_asked_only_of_routes_that_scale_it():
    checks = {case.check for case in cases_of() if case.check.endswith(".large_state")}
    assert checks == {"scan.large_state", "scan_backward.large_state", "stream.large_state"}
    released = [{key: value for key, value in entry.items() if key != "scales_state"} for entry in TABLE]
    assert [case for case in plan(released, "sm_90a", Options()) if case.check in checks] == []


def test_a_route_without_checks_cannot_slip_through():
    with pytest.raises(ValueError, match="no checks"):
        plan([route("fft", ["fft.forward"])], "sm_90a", Options())


def new_trial(identity="case"):
    return Trial(None, Case(identity, "route", "gemm.probe", {}), CPU)


def digest_of(tensor, identity="case"):
    trial = new_trial(identity)
    trial.record({"out": tensor})
    trial.settle()
    return trial.digest()


@pytest.mark.parametrize("count", [10, 100_000])
def test_a_digest_is_bound_to_bits_order_shape_and_case(count):
    values = torch.arange(count, dtype=torch.float32)
    signed, swapped = values.clone(), values.clone()
    signed[0], swapped[[3, 7]] = -0.0, values[[7, 3]]
    digests = [*map(digest_of, (values, signed, swapped, values.view(2, -1))), digest_of(values, "other")]
    assert len(set(digests)) == len(digests)
    assert digest_of(values.view(2, -1).T.contiguous().T) == digests[3]


def test_the_checksum_sees_past_its_first_slice():
    values = torch.zeros((1 << 22) + 5, dtype=torch.float16)
    before = checksum(values)
    values[-1] = 1
    assert not torch.equal(checksum(values), before)


def test_draws_have_the_same_bits_everywhere():
    """Pinned, because digests from different machines are compared."""
    assert checksum(Draws("seed", CPU).normal((3, 700_000), torch.float32)).tolist() == [-6732302799886413140]


@pytest.mark.parametrize("wrong", [1.5, torch.nan, torch.inf])
def test_one_wrong_element_is_named(wrong):
    trial, reference = new_trial(), torch.ones(300, 400, dtype=torch.float64)
    got = reference.float()
    got[7, 11] = got[200, 0] = wrong
    trial.expect_close("out", got, torch.float32, reference, Tolerance(reference / 4, 1.0))
    with pytest.raises(Failure, match="2 of 120000") as failure:
        trial.settle()
    assert failure.value.coordinate == (7, 11)


def test_a_small_error_everywhere_breaks_the_whole_bound():
    trial, reference = new_trial(), torch.ones(8, dtype=torch.float64)
    trial.expect_close("out", reference.float() + 0.125, torch.float32, reference, Tolerance(reference, 0.1))
    with pytest.raises(Failure, match=r"relative error 0\.125"):
        trial.settle()


@pytest.mark.parametrize("layout", ["dense", "offset", "padded", "aligned", "sequence_major", "transposed"])
def test_a_placed_tensor_keeps_its_values_and_is_watched(layout):
    trial, values = new_trial(), torch.arange(30.0).view(2, 3, 5)
    guard, original = Guard(trial), torch.empty
    placed = guard.place("x", values, layout)
    assert torch.equal(placed, values)
    assert (placed.is_contiguous() and placed.data_ptr() % 16 == 0) == (layout == "dense")
    with guard.watching():
        assert torch.empty((2, 2), dtype=torch.bfloat16, device=CPU).isnan().all()
        placed.as_strided((1,), (1,), placed.storage_offset() - 1).zero_()
    assert torch.empty is original
    with pytest.raises(Failure, match="input x or its red zone"):
        trial.settle()


def test_every_change_of_route_is_found():
    edges = [2, 5, 17, 129, 130, 1000, 8192]
    assert changes(lambda m: sum(m >= edge for edge in edges), 8192) == edges
    assert changes(lambda m: -(-m // 64) % 2, 300) == [65, 129, 193, 257]


def test_one_route_of_each_class_checks_the_natural_choice_up_to_8192_rows():
    cases = cases_of(check="gemm.selection")
    classes = {(case.route, case.params["op"]) for case in cases}
    assert classes == {("wide", "nt"), ("exact", "nt"), ("exact", "nn"), ("tf32", "nn")}
    assert {case.params["shape"][0] for case in cases} == {8192}
