"""What the tests run inside a host. Each function takes its place: the rank, the number of ranks, and a folder."""

import random
import sys
from unittest import mock

import torch
from torch.nn import functional

from ssd_qualify import bundle

from . import engine
from .engine import BLOCK, DSTATE, HEADDIM, HEADS, HIDDEN, WIDTH, Engine, build, configure
from .whole import differences, logprobs, refusal  # noqa: F401

INNER = HEADS * HEADDIM


def _weights(groups):
    """A row of either projection has one power of two, so that no order of summation can change a product's bits."""
    torch.manual_seed(groups)
    mixed = INNER + 2 * groups * DSTATE

    def picks(rows, columns):
        return functional.one_hot(torch.randint(columns, (rows,)), columns) * 0.5 ** torch.randint(2, (rows, 1))

    weights = {"in_proj.weight": picks(INNER + mixed + HEADS, HIDDEN), "out_proj.weight": picks(HIDDEN, INNER)}
    weights.update({"conv1d.weight": torch.randn(mixed, 1, WIDTH) / 2, "conv1d.bias": torch.randn(mixed) / 4})
    weights.update(A=-torch.rand(HEADS), D=torch.randn(HEADS) / 8, dt_bias=torch.rand(HEADS) - 4)
    return {name: tensor.bfloat16() for name, tensor in {**weights, "norm.weight": torch.rand(INNER) + 0.5}.items()}


def _in_float64(weights, groups, hidden):
    w = {name: tensor.double() for name, tensor in weights.items()}
    z, xBC, dt = (hidden.double() @ w["in_proj.weight"].T).split([INNER, INNER + 2 * groups * DSTATE, HEADS], 1)
    xBC = functional.conv1d(
        functional.pad(xBC.T, (WIDTH - 1, 0)), w["conv1d.weight"], w["conv1d.bias"], groups=xBC.shape[1]
    )
    x, B, C = functional.silu(xBC.T).split([INNER, groups * DSTATE, groups * DSTATE], 1)
    B, C = (each.unflatten(1, (groups, DSTATE)).repeat_interleave(HEADS // groups, 1) for each in (B, C))
    x, steps, state, ys = x.unflatten(1, (HEADS, HEADDIM)), functional.softplus(dt + w["dt_bias"]), 0, []
    for value, step, key, query in zip(x, steps[:, :, None, None], B[:, :, None], C[:, :, None], strict=True):
        state = state * (-w["A"].exp()[:, None, None] * step).exp() + step * value[..., None] * key
        ys.append((state * query).sum(2) + w["D"][:, None] * value)
    u = (torch.stack(ys).flatten(1) * functional.silu(z)).unflatten(1, (groups, -1))
    return (functional.rms_norm(u, u.shape[-1:], eps=1e-5).flatten(1) * w["norm.weight"]) @ w["out_proj.weight"].T


def _serve(served, texts, seed, exact):
    """Seeded chunks, batches, drafts and preemptions. Returns each text's outputs. The last may hit a prefix."""
    draw, requests, prompts = random.Random(seed), [served.admit() for _ in texts], [70, 1, 130, 110]
    outputs = [torch.full_like(text, torch.nan) for text in texts]
    waiting = {len(texts) - 1} if served.caches else set()
    for turn in range(10_000):
        if waiting and requests[0].length > 2 * BLOCK:
            requests[-1], outputs[-1][: 2 * BLOCK] = served.admit(requests[0].blocks[:2]), outputs[0][: 2 * BLOCK]
            waiting.clear()
        if turn == 20:
            served.preempt(requests[1])
            prompts[1], requests[1] = max(requests[1].length, 1), served.admit()
        running = [at for at, text in enumerate(texts) if requests[at].length < len(text) and at not in waiting]
        if not running:
            return outputs
        decodes, prefills, rejected, checkpoints = {}, {}, {}, {}
        for at in draw.sample(running, draw.randint(1, len(running))):
            text, start = texts[at], requests[at].length
            if start >= prompts[at]:
                good, rejected[at] = min(draw.randint(1, 1 + served.drafts), len(text) - start), 0
                rejected[at] = draw.randint(0, 1 + served.drafts - good)
                decodes[at] = torch.cat((text[start : start + good], -text[: rejected[at]]))
            else:
                end = min(start + draw.choice((2, 17, 40, 64, 200)), prompts[at])
                end += start > 0 and end == start + 1  # vLLM would have put a lone token among the decodes
                boundary = (start // BLOCK + 1) * BLOCK
                if served.caches and end > boundary:
                    if engine.IS_OLD or exact or start % BLOCK:
                        end = boundary
                    else:
                        end, checkpoints[at] = min(end, boundary + BLOCK), (BLOCK, requests[at].blocks[start // BLOCK])
                prefills[at] = text[start:end]
        order = [*decodes, *sorted(prefills, key=lambda at: len(prefills[at]) > 1 or not requests[at].length)]
        starts, new = [requests[at].length for at in order], {**decodes, **prefills}
        rows = [(requests[at], new[at]) for at in order]
        # vLLM 0.26 leaves out what was accepted when a step has no drafts, which only exact mode can do without.
        accepts = not (exact and engine.IS_OLD) or any(len(hidden) > 1 for hidden in decodes.values())
        results = served.step(
            rows[: len(decodes)], rows[len(decodes) :], 0 if prefills else draw.randint(0, 2),
            {order.index(at): checkpoint for at, checkpoint in checkpoints.items()}, accepts,
        )  # fmt: skip
        for at, start, out in zip(order, starts, results, strict=True):
            if at in decodes:
                served.accept(requests[at], len(out), rejected[at])
            outputs[at][start : requests[at].length] = out[: requests[at].length - start]
    raise AssertionError("the requests never ended")


@torch.inference_mode()
def serve(place, exact, groups=2, **options):
    """The layer's class, the worst token's error against float64, and how many outputs differ from a lone prefill's."""
    weights = _weights(groups)
    served = Engine(configure(place, groups, **options), weights)
    texts = list(torch.randn(4, 150, HIDDEN).bfloat16())
    texts[-1][: 2 * BLOCK] = texts[0][: 2 * BLOCK]
    errors, moved = [], 0
    for text, out in zip(texts, _serve(served, texts, repr(options), exact), strict=True):
        expected, request = _in_float64(weights, groups, text), served.admit()
        errors.append(((out - expected).norm(dim=1) / expected.norm(dim=1)).max().item())
        moved += int((out != served.step([], [(request, text)])[0]).sum())
        served.preempt(request)
    return type(served.mixer).__name__, max(errors, key=lambda error: (error != error, error)), moved


@torch.inference_mode()
def first_token(place):
    """Whether it counts as a decode, and the error. The second table is that of another group of layers."""
    weights, decodes, errors = _weights(2), [], []
    served, text = Engine(configure(place), weights), torch.randn(1, HIDDEN).bfloat16()
    one = torch.ones(1, dtype=torch.int32)
    step = served.builder.build(0, engine.describe(one, one, 3 * one[None], one.bool(), 1))
    for table in (None, 7 * one[None]):
        each = step if table is None else served.builder.update_block_table(step, table, None)
        with engine.set_forward_context({engine.NAME: each}, served.config):
            out, expected = served.mixer(text), _in_float64(weights, 2, text)
        decodes.append(sys.modules["ssd_vllm.steps"].plain(each).decodes is not None)
        errors.append((out - expected).norm() / expected.norm())
    return decodes, torch.stack(errors).max().item()


def graph_inputs(place, drafts):
    """The addresses and slots that a layer is given for a decode, and for a first prefill of the same shape."""
    builder, found = Engine(configure(place, drafts=drafts), _weights(2)).builder, []
    counts, lengths = torch.tensor([1 + drafts], dtype=torch.int32), torch.empty(1, dtype=torch.int32)
    for page, length in ((3, 50), (7, 1 + drafts)):
        pages = torch.full((1, 1 + drafts), page, dtype=torch.int32)
        part = builder.build(0, engine.describe(counts, lengths.fill_(length), pages, lengths < 50, 1 + drafts)).part
        found.append((part.slots.data_ptr(), part.cu_seqlens is None, part.slots.item()))
    return found


def start(place, version=None, settings=None, **options):
    """The modules of the layer's classes, or the reason for which there is no layer."""
    engine.vllm.__version__ = version or engine.vllm.__version__
    try:
        mixer = build(engine.change(configure(place, **options), settings))
        mixer.get_attn_backend()
    except RuntimeError as refused:
        return str(refused)
    return type(mixer).__module__, type(mixer.norm).__module__


def plamo2(place):
    """The reason for which there is no such model."""
    engine.load_general_plugins()
    try:
        engine.ModelRegistry.models["Plamo2ForCausalLM"].load_model_cls()(vllm_config=None)
    except RuntimeError as refused:
        return str(refused)


def loaded(place):
    """Where the bundle came from, and what vLLM files its compiled graphs under."""
    with mock.patch.object(bundle, "load", wraps=bundle.load) as load:  # which gives the host's own copy again
        configure(place)
    return str(load.call_args.args[0]), engine.vllm.envs.compile_factors()["SSD_KERNELS_BUNDLE"]


@torch.inference_mode()
def compiled(place):
    """Whether the layer is one graph with eager's bits, as vLLM compiles it while it has no cache yet."""
    served = Engine(configure(place, groups=1), _weights(1))
    x, gate = torch.randn(2, 5, INNER // place[1]).bfloat16()
    norm = torch.compile(served.mixer.norm, fullgraph=True, backend="aot_eager", dynamic=True)
    with engine.set_forward_context(None, served.config):
        measured = torch.compile(served.mixer, fullgraph=True, backend="eager")(torch.ones(5, HIDDEN).bfloat16())
    return torch.equal(norm(x, gate), served.mixer.norm(x, gate)) and bool(measured.isfinite().all())
