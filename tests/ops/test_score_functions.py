import math
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import oracle
import tilewright as tw
from attention_cases import check, check_gradients, in_sequence, integers, paged, score_options, tensors
from score_functions import RandomFunctions
from tilewright.ops.attention.call import AttentionCall, Variant

HALF = torch.float16


def functions_of(drawn):
    return {"score_mod": drawn.score_mod, "mask_mod": drawn.mask_mod}


@pytest.mark.parametrize("seed", range(2))
def test_random_functions(attention_device, seed):
    sizes = [(2, 270, 390), (1, 390, 261)] if attention_device == "cuda" else [(1, 30, 140), (1, 135, 40)]
    q, k, v = tensors(attention_device, HALF, *sizes[seed % 2], heads=2, kv_heads=1 + seed % 2)
    drawn = RandomFunctions(seed, attention_device, 2, 2)
    options = functions_of(drawn) | ({"window": (140, 20), **score_options(q)} if seed % 2 else {})
    check(q, k, v, **options)
    check_gradients(q, k, v, **options, **({"captured": drawn.learned} if seed % 2 else {"dropout": 0.2}))


@pytest.mark.parametrize("seed", range(4, 24))
def test_random_functions_in_float64(seed):
    q, k, v = tensors("cpu", torch.float64, 2, 50, 90, heads=2, kv_heads=1, dim=8)
    drawn = RandomFunctions(seed, "cpu", 2, 2)
    learned = {name: x.double().requires_grad_() for name, x in drawn.learned.items()}
    options = {"score_mod": partial(drawn.score_mod, **learned), "mask_mod": drawn.mask_mod}
    leaves, d_out = [*(x.requires_grad_() for x in (q, k, v)), *learned.values()], torch.randn_like(q)
    ours, theirs = (
        [out, *torch.autograd.grad(out, leaves, d_out, materialize_grads=True)]
        for out in (tw.attention(q, k, v, **options), oracle.attention(q, k, v, **options))
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)  # the oracle's integers become float32


def test_packed_sequences(attention_device):
    q, k, v = tensors(attention_device, HALF, 1, 90, 140, heads=1, kv_heads=1)
    drawn = RandomFunctions(30, attention_device, 4, 2)
    bounds = [3, 70, 70, 85], [0, 80, 130, 140]
    check_gradients(q, k, v, bounds, return_lse=True, captured=drawn.learned, **functions_of(drawn))


@pytest.mark.parametrize("queries", [1, 40])
def test_a_paged_cache(attention_device, queries):
    q, k, v = tensors(attention_device, HALF, 2, queries, 192, heads=2, kv_heads=1)
    options, lengths = functions_of(RandomFunctions(31, attention_device, 2, 2)), integers([150, 47], attention_device)
    *caches, table = paged(k, v, lengths, 16)
    out = tw.attention_cached(q, *caches, lengths, block_table=table, causal=True, **options)
    for b, length in enumerate(lengths.tolist()):
        own = q[b : b + 1], k[b : b + 1, :length], v[b : b + 1, :length]
        oracle.assert_accurate(
            out[b : b + 1], oracle.attention, *own, True, **in_sequence(options, b, length - queries)
        )


def _of_floats(x, y):
    return [
        *(x.exp(), torch.exp2(x), x.expm1(), y.log(), y.log2(), y.log10(), y.log1p(), y.sqrt(), y.rsqrt(), x.cos()),
        *(x.erf(), x / y, 1 - x, x**2, x**3, y**x, 2**x, y.reciprocal(), x.abs(), x.sign(), x % y, torch.fmod(x, y)),
        *(
            x.floor(),
            x.ceil(),
            x.trunc(),
            x.round(),
            torch.round(x, decimals=1),
            x.long() * x,
            x.clamp(-0.5, 0.5),
            torch.max(x, y),
            F.relu(x),
        ),
        *(F.silu(x), F.logsigmoid(x), F.leaky_relu(x, 0.3), x.masked_fill(x < 0, 2), x.where(x > 0, y), x.detach() * x),
        *(F.elu(x, 0.5), F.gelu(x), F.gelu(x, approximate="tanh"), torch.hypot(x, y), torch.lerp(x, y, 0.3)),
        *((y * 1e-8).log1p() * 1e8, (x * 1e-8).expm1() * 1e8, (x / 8).expm1(), torch.maximum(x, x.detach())),
        *(torch.sub(x, y, alpha=2), torch.where(x > 0, x.relu().sqrt(), 0.0), torch.full_like(x, 3) * x.isfinite()),
    ]


def _of_integers(x, y):
    return [
        *(
            x // 7,
            x % 7,
            x // -3,
            x % -3,
            x // 1,
            x // y,
            x % y,
            100 // y,
            torch.div(x, y, rounding_mode="trunc"),
            x / 8,
        ),
        *(x << 2, x >> 1, ~x, x & y, x | 5, x**2 // 9, 2 ** (y % 5), (x % 4) ** 3, x * 2**40 // 2**39, x.sign()),
        *(
            x.minimum(y),
            ~torch.maximum(x > 0, y > 0),
            (x > 0) + (y > 0),
            (x > 0) * 3,
            torch.logical_xor(x, y > 0),
            (x / 41).floor(),
            x * np.int64(2),
        ),
    ]


def _changed(function, x):
    """What a score function makes of each x, read from the log-sum-exp of rows with one key."""
    q = F.pad(x[None, :, None, None], (0, 15))
    return tw.attention(q, *[q.new_ones(1, 1, 1, 16)] * 2, scale=1, score_mod=function, return_lse=True)[1].flatten()


@pytest.mark.parametrize("kind", ["floats", "integers"])
def test_every_operation_and_its_derivative(attention_device, kind):
    dtype = torch.float32 if attention_device == "cpu" else HALF  # which the CUDA kernels take
    x, y = (
        torch.tensor([-2.9, -0.3, 0.7, 3.1], device=attention_device),
        integers([3, -4, 9, -1], attention_device),
    )

    def each(x, row, y):
        return _of_floats(x, x * x + 0.5) if kind == "floats" else _of_integers(row * 27 - 40, y[row].long())

    def function(score, b, h, i, j, y=y):
        for number, value in enumerate(each(score, i % 4, y)):
            score = torch.where(i // 4 == number, value, score)
        return score

    given = x.repeat(len(each(x, torch.arange(4, device=x.device), y))).to(dtype).requires_grad_()
    wide = given.detach().double().cpu().requires_grad_()  # on a GPU, PyTorch takes 41 / 41 for a little under 1
    ours, truth = _changed(function, given).cpu(), function(wide, 0, 0, torch.arange(len(wide)), 0, y.cpu())
    torch.testing.assert_close(ours, truth.float(), rtol=1e-5, atol=1e-5)
    slopes = [torch.autograd.grad(out.sum(), leaf)[0].to("cpu", dtype) for out, leaf in ((ours, given), (truth, wide))]
    torch.testing.assert_close(*slopes, rtol=max(4 * torch.finfo(dtype).eps, 1e-5), atol=1e-4)


def test_an_integer_past_31_bits_hides_the_same_keys_in_both_passes(attention_device):
    def hashed(b, h, i, j):
        return (i - j - b) * 2654435761 % 22 < 3

    q = torch.zeros(2, 1, 2, 129, device=attention_device, dtype=HALF)[..., 1:].requires_grad_()  # not for Hopper's
    k = torch.eye(128, device=attention_device, dtype=HALF)[None, :113, None].repeat(2, 1, 1, 1)
    _, lse = tw.attention(q, k, k, mask_mod=hashed, return_lse=True)
    seen = torch.autograd.grad(lse.sum(), q)[0][:, 0, 0, :113] != 0
    assert torch.equal(seen.cpu(), hashed(torch.arange(2)[:, None], 0, 0, torch.arange(113)))


def test_an_index_stays_inside_its_tensor(attention_device):
    q, k, v = tensors(attention_device, HALF, 1, 70, 70)
    memory = torch.full((3, 200), torch.nan, device=attention_device)
    table = memory[1, 90:100].normal_()
    out = tw.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[(i - j) * 10**h] + table[j - 2**40])

    def inside(index):
        return table[index.where((index >= -10) & (index < 10), 9)]

    oracle.assert_accurate(out, oracle.attention, q, k, v, score_mod=lambda s, b, h, i, j: s + inside((i - j) * 10**h))


def test_what_a_function_gives_at_hidden_pairs_and_in_padding_does_no_harm(attention_device):
    q, k, v = (x.requires_grad_() for x in tensors(attention_device, HALF, 1, 70, 70, heads=1, kv_heads=1))

    def gradients(function):
        out = tw.attention(q, k, v, mask_mod=lambda b, h, i, j: i >= j, score_mod=function, deterministic=True)
        return [out, *torch.autograd.grad(out, (q, k, v), torch.ones_like(out))]

    found = gradients(lambda s, b, h, i, j: s * ((i - j + 1) * (70 - i)).sqrt() / 40)
    torch.testing.assert_close(found, gradients(lambda s, b, h, i, j: s * ((i - j + 1) * (70 - i)).abs().sqrt() / 40))


def test_slopes_and_a_learned_bias_repeat_when_deterministic(device):
    q, k, v = tensors(device, HALF, 2, 20, 30)
    slopes, bias = (torch.rand(shape, device=device).div(8).requires_grad_() for shape in (2, (20, 30)))
    for deterministic in (False, True):
        check_gradients(q, k, v, alibi_slopes=slopes, mask=bias, deterministic=deterministic)


class Settings:
    gain, offset = 1.0, 0


def test_captured_values_are_never_stale_and_do_not_change_the_code(device):
    q, k, v = tensors(device, HALF, 1, 20, 30)
    table, width, codes = torch.randn(64, device=device), 3, set()
    options = {
        "score_mod": lambda s, b, h, i, j: s * Settings.gain + table[j + Settings.offset],
        "mask_mod": lambda b, h, i, j: i // width == j // width,
    }
    for Settings.gain, Settings.offset, width in [(1.0, 0, 3), (0.5, 1, 1), (2, 16, 16)]:
        table = table.flip(0) if width == 1 else table.neg_()
        oracle.assert_accurate(tw.attention(q, k, v, **options), oracle.attention, q, k, v, **options)
        codes.add(Variant.of(AttentionCall(q[:, width:], k, v).with_options(options)).code)
    assert len(codes) == 1


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda s, b, h, i, j: torch.lgamma(s), "lgamma"),
        (lambda s, b, h, i, j: s.cumsum(0), "cumsum"),
        (lambda s, b, h, i, j: s if i > j else -s, "torch.where"),
        (lambda s, b, h, i, j: math.exp(s), "math"),
        (lambda s, b, h, i, j: s * [1, 2][h], "list"),
        (lambda s, b, h, i, j: s * {0: 2}.get(h, 1), "a dict"),
        (lambda s, b, h, i, j: s + torch.ones(3, 4)[h], "an index for each axis"),
        (lambda s, b, h, i, j: s + torch.ones(3), "a whole tensor"),
        (lambda s, b, h, i, j: s + torch.ones(3)[i / 2], "a float as an index"),
        (lambda s, b, h, i, j: s + torch.ones(3, device="meta")[i], "move it to cpu"),
    ],
)
def test_an_error_names_the_operation_and_the_line(function, named):
    place = f"{re.escape(__file__)}, line {function.__code__.co_firstlineno}: .lambda"
    with pytest.raises(NotImplementedError, match=f"(?s){named}.*{place}"):
        tw.attention(*tensors("cpu", HALF, 1, 4, 4), score_mod=function)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_mod": lambda b, h, i, j: i - j}, "must return a bool"),
        ({"score_mod": lambda s, b, h, i, j: None}, "must return one scalar"),
        ({"score_mod": torch.ones(4)}, "must be a function"),
        ({"score_mod": lambda s, b, h, i, j: s + torch.ones(4).double()[..., i]}, "float64"),
        ({"mask": lambda b, h, i, j: i > j}, "tw.block_mask"),
    ],
)
def test_what_is_no_such_function_is_refused(options, message):
    with pytest.raises(TypeError, match=message):
        tw.attention(*tensors("cpu", HALF, 1, 4, 4), **options)


class Model(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.table, self.cap, self.width = torch.nn.Parameter(torch.randn(2, 80, device=device)), 5.0, 9

    def forward(self, q, k, v, documents):
        def visible(b, h, i, j):
            return (documents[i] == documents[j]) & (self.width > i - j)

        def changed(score, b, h, i, j):
            return self.cap * torch.tanh(score / self.cap) + self.table[h, i - j]

        mask = tw.block_mask(visible, None, None, q.shape[1], k.shape[1], q.device)
        return tw.attention(q, k, v, mask=mask, score_mod=changed)


@pytest.mark.parametrize("way", ["compile", "export"])
def test_traced_programs_follow_what_is_captured(fast_device, way):
    model, inputs = Model(fast_device), tensors(fast_device, HALF, 1, 40, 40)
    documents = torch.arange(40, device=fast_device) // 15
    if way == "compile":
        torch.compiler.reset()
        traced = torch.compile(model, fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(model, (*inputs, documents)).module()
    for step in range(3):
        if way == "compile":
            model.cap, model.width = 5.0 - step, 9 + step
        results = [function(*inputs, documents // (1 + step)) for function in (traced, model)]
        gradients = [torch.autograd.grad(out.sum(), model.table)[0] for out in results]
        assert torch.equal(*results)
        torch.testing.assert_close(*gradients)


def test_a_checkpointed_block_compiles_whole():
    def visible(b, h, i, j):
        seen = i >= j
        seen &= i - j < 5
        return seen

    def changed(score, b, h, i, j):
        score = score * 2
        score += j / 9
        return score

    def block(x):
        return tw.attention(x, x, x, mask=mask, score_mod=changed)

    mask, x = tw.block_mask(visible, None, None, 9, 9, "cpu"), torch.randn(1, 9, 2, 8, requires_grad=True)
    compiled = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend="aot_eager", fullgraph=True)
    ours, theirs = ([out, *torch.autograd.grad(out.sum(), x)] for out in (compiled(x), block(x)))
    torch.testing.assert_close(ours, theirs)


def test_vmap_over_a_captured_tensor():
    (q, k, v), tables = tensors("cpu", torch.float32, 2, 5, 7), torch.randn(3, 2, 7)

    def attend(table):
        return tw.attention(q, k, v, score_mod=lambda s, b, h, i, j: s + table[b, j])

    assert torch.equal(torch.vmap(attend)(tables), torch.stack(list(map(attend, tables))))
