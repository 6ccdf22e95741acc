"""The checks that only the scan has. In a backward check they cover the gradients too."""

from dataclasses import replace

import torch

from ..subject import pick
from ..trial import Tensors, Trial
from .spec import BLOCK, Span
from .subject import OF_TOKENS, Scan


def _share(scan: Scan, results: Tensors, at: int) -> Tensors:
    """What belongs to one sequence, named and shaped as if it had been a call of its own."""
    spans, finals, listed = scan.spec.spans()
    span = spans[at]
    share = pick(results, OF_TOKENS, span.tokens)
    if at in finals and "final_states" in results:
        share["final_states"] = results["final_states"][finals.index(at)][None]
    if at in listed and "varlen_states" in results:
        share["final_states"] = results["varlen_states"][at][None]
    if span.initial is not None and "dinitial_states" in results:
        share["dinitial_states"] = results["dinitial_states"][span.initial][None]
    return share


def _sequence(scan: Scan, at: int) -> Scan:
    return scan.alone(scan.spec.spans()[0][at], _share(scan, scan.tensors, at).get("final_states"))


def independence(trial: Trial, scan: Scan) -> None:
    """A sequence has the same bits alone, in a batch, in a packed row, and when the GPU takes several waves."""
    together = scan.run()
    for at, span in enumerate(scan.spec.spans()[0]):
        alone = _sequence(scan, at).run(note=f"(tokens {span.start}:{span.end} of row {span.row})")
        trial.expect_same("differs from that of the same sequence among others", alone, _share(scan, together, at))


def schedules(trial: Trial, scan: Scan) -> None:
    """Rows whose states are handed between thread blocks have the bits of the same rows in a table of spans."""
    spec = replace(scan.spec, labels=[[[0, scan.spec.length]]] * scan.spec.batch)
    labels = torch.zeros(spec.batch, spec.length, dtype=torch.int32, device=trial.device)
    expected = Scan(trial, spec, {**scan.tensors, "seq_idx": labels}).run()
    trial.expect_same("depends on the schedule", scan.run(), expected)


def selection(trial: Trial, scan: Scan) -> None:
    """Where this route is the first choice, unforced calls give its bits at another batch size and layout."""
    expected, what = scan.run(), "differs between this route and the one selected"
    with trial.instead(None):
        trial.expect_same(what, scan.run(), expected)
        trial.expect_same(what, _sequence(scan, 0).run("offset"), _share(scan, expected, 0))


def non_finite(trial: Trial, scan: Scan, victim: int, planted: list[tuple[str, str, int]]) -> None:
    """A NaN or infinity changes no bit of another sequence or of an earlier block, and a NaN shows at its token.

    Each of `planted` is an input ("out" for its gradient), a value, and an index into sequence `victim`.
    """
    clean, spans = scan.run(), scan.spec.spans()[0]
    row, start, end, _ = spans[victim]
    for name, value, index in planted:
        token, spoiled = index % (end - start), scan.tensors[name].clone()
        spoiled[row, start + token].fill_(float(value))
        note = f"with {value} in {'dout' if name == 'out' else name}[{row}, {start + token}]"
        results = scan.changed(**{name: spoiled}).run(note=note)
        for at in range(len(spans)):
            if at != victim:
                trial.expect_same(f"of sequence {at} changed", _share(scan, results, at), _share(scan, clean, at))
        before = Span(row, start, start + token // BLOCK * BLOCK, None).tokens
        trial.expect_same("changed in an earlier block", pick(results, ["out"], before), pick(clean, ["out"], before))
        if value == "nan" and name != "out":
            hidden = ~results["out"][row, start + token].isnan()
            trial.expect_none(hidden, "out hides the NaN at that token: [head, channel] is")


def prefix(trial: Trial, scan: Scan, lengths: list[int]) -> None:
    """A prefix of a sequence gives the same prefix of its output, bit for bit."""
    whole = scan.run()["out"]
    for length in lengths:
        results = scan.alone(Span(0, 0, length, 0)).run()
        trial.expect_same("is no prefix of the whole sequence's", results, {"out": whole[:1, :length]})


def later_tokens(trial: Trial, scan: Scan, start: int, values: list[str]) -> None:
    """Later tokens change no bit of an earlier output, however small or large their finite values are."""
    expected = {"out": scan.run()["out"][:, :start]}
    for value in values:
        for names in (["x", "z"], ["dt", "B", "C"]):
            later = {name: scan.tensors[name].clone() for name in names}
            for tensor in later.values():
                info = torch.finfo(tensor.dtype)
                tensor[:, start:] = {"-0": -0.0, "subnormal": info.tiny / 4, "large": 300.0, "largest": info.max}[value]
            results = scan.changed(**later).run(note=f"with {value} {', '.join(names)} from token {start}")
            trial.expect_same("depends on later tokens", {"out": results["out"][:, :start]}, expected)


def cut(trial: Trial, scan: Scan, edges: list[int]) -> None:
    """A sequence that is cut at multiples of 64 tokens, with its state carried over, gives the bits of the whole."""
    whole = results = scan.run()
    for start, end in zip([0, *edges], [*edges, scan.spec.length], strict=True):
        results = scan.alone(Span(0, start, end, 0)).run(note=f"(tokens {start}:{end})")
        trial.expect_same("differs from that of the uncut sequence", results, {"out": whole["out"][:, start:end]})
        scan = scan.changed(initial_states=results["final_states"])
    trial.expect_same("differs from that of the uncut sequence", results, {"final_states": whole["final_states"]})


def chunk_size(trial: Trial, scan: Scan, sizes: list[int]) -> None:
    """The chunk_size argument changes no bit."""
    expected = scan.run()
    for size in sizes:
        results = Scan(trial, replace(scan.spec, chunk_size=size), scan.tensors).run()
        trial.expect_same("depends on chunk_size", results, expected)
