"""Acceptance graphs for quantization passes.

Each case returns ``(module, example_inputs, dynamic_shapes or None)`` and is
deterministic. The right answer is always ``module(*example_inputs)``. Only torch
and torchao are imported. The names in NEEDS_EXECUTORCH call ops that exist only
after ``import executorch.exir.passes._quant_patterns_and_replacements``.
"""

import functools

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
import torchao.quantization.quant_primitives  # noqa: F401  (registers torchao)
from torch import nn
from torch.export import Dim

QD, AO, ATEN = torch.ops.quantized_decomposed, torch.ops.torchao, torch.ops.aten
CASES = {}
NEEDS_EXECUTORCH = {"embedding_byte", "embedding_4bit", "embedding_2bit"}

# (scale, zero point, min, max, dtype)
A = (0.05, 3, -128, 127, torch.int8)
COARSE = (0.5, -2, -128, 127, torch.int8)
FINE = (0.02, 0, -128, 127, torch.int8)
I16 = (0.001, 0, -32768, 32767, torch.int16)
U8 = (0.3, 128, 0, 255, torch.uint8)
I8, I4 = (-128, 127, torch.int8), (-8, 7, torch.int8)


def case(fn, name=None):
    @functools.wraps(fn)
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module, inputs, *dynamic = fn()
        return module, inputs, dynamic[0] if dynamic else None

    CASES[name or fn.__name__] = seeded
    return seeded


class Fn(nn.Module):
    """``fn(self, *inputs)`` with the keyword tensors as buffers or parameters."""

    def __init__(self, fn, **state):
        super().__init__()
        self.fn = fn
        for name, value in state.items():
            if isinstance(value, (nn.Parameter, nn.Module)):
                setattr(self, name, value)
            else:
                self.register_buffer(name, value)

    def forward(self, *xs):
        return self.fn(self, *xs)


def dyn(*dims):
    """dynamic_shapes for a one-input Fn."""
    return ((dict.fromkeys(dims, Dim.DYNAMIC),),)


def kwargify(gm):
    """Respell Q/DQ and norm arguments as keywords (torch.export makes them positional)."""
    for n in gm.graph.nodes:
        schema = getattr(n.target, "_schema", None)
        if schema is not None and ("quantize" in schema.name or "_norm" in schema.name):
            names = [a.name for a in schema.arguments]
            n.kwargs, n.args = {**dict(zip(names[1:], n.args[1:])), **n.kwargs}, n.args[:1]
    gm.recompile()
    return gm


def q(x, e=A):
    return QD.quantize_per_tensor.default(x, *e)


def dq(x, e=A, **kw):
    return QD.dequantize_per_tensor.default(x, *e, **kw)


def fq(x, e=A):
    return dq(q(x, e), e)


def X(*shape):
    return torch.randn(*(shape or (4, 8)))


def W(*shape, lo=-127, hi=127):
    return torch.randint(lo, hi + 1, shape, dtype=torch.int8)


def S(*shape):
    return torch.rand(*shape) * 0.02 + 0.01


def Z(*shape):
    return torch.randint(-3, 4, shape)


def wdq(m, s=None):
    return QD.dequantize_per_channel(m.w, m.s if s is None else s, m.z, 0, *I8)


def weight():
    return {"w": W(8, 8, lo=-20, hi=20), "s": S(8), "z": Z(8)}


def unary(e):
    return Fn(lambda m, x: fq(torch.tanh(fq(x, e)), e)), (X(),)


# ---------------------------------------------------------------- op coverage
@case
def per_tensor():
    """Control: Q/DQ, tanh, Q/DQ."""
    return unary(A)


@case
def per_tensor_tensor():
    """The .tensor overload with constant scale and zero point shared by Q and DQ."""

    def p(m, x):
        return QD.dequantize_per_tensor.tensor(QD.quantize_per_tensor.tensor(x, m.s, m.z, *I8), m.s, m.z, *I8)

    return Fn(lambda m, x: p(m, torch.tanh(p(m, x))), s=torch.tensor([0.05]), z=torch.tensor([3])), (X(),)


@case
def per_tensor_tensor2():
    """The .tensor2 overload: the range is tensors too."""

    def p(m, x):
        a = (m.s, m.z, m.lo, m.hi, torch.int8)
        return QD.dequantize_per_tensor.tensor2(QD.quantize_per_tensor.tensor2(x, *a), *a)

    t = torch.tensor
    return Fn(lambda m, x: p(m, torch.tanh(p(m, x))), s=t([0.05]), z=t([3]), lo=t([-128]), hi=t([127])), (
        X(),
    )


@case
def per_channel_weight():
    """Control: frozen per-channel weight into linear."""
    return Fn(lambda m, x: fq(F.linear(fq(x), wdq(m))), **weight()), (X(),)


@case
def per_channel_weight_no_zp():
    """Per-channel weight with zero_points=None."""
    return Fn(
        lambda m, x: fq(F.linear(fq(x), QD.dequantize_per_channel(m.w, m.s, None, 0, *I8))),
        w=W(8, 8, lo=-20, hi=20),
        s=S(8),
    ), (X(),)


@case
def per_channel_activation():
    """Per-channel Q/DQ at both ends of the graph, axis=-1, sharing scale buffers."""

    def p(m, x):
        return QD.dequantize_per_channel(QD.quantize_per_channel(x, m.s, m.z, -1, *I8), m.s, m.z, -1, *I8)

    return Fn(lambda m, x: p(m, torch.tanh(p(m, x))), s=S(8), z=Z(8)), (X(),)


@case
def per_channel_weight_unfrozen():
    """Float weight with a per-channel Q/DQ pair (fold_quantize=False)."""

    def f(m, x):
        a = (m.s, m.z, 0, *I8)
        return fq(F.linear(fq(x), QD.dequantize_per_channel(QD.quantize_per_channel(m.w, *a), *a)))

    return Fn(f, w=nn.Parameter(X(8, 8) * 0.2), s=S(8), z=Z(8)), (X(),)


@case
def per_channel_scale_computed():
    """Scales are a constant expression (s * 2), not a buffer."""
    return Fn(lambda m, x: fq(F.linear(fq(x), wdq(m, m.s * 2))), **weight()), (X(),)


def _group(size, zp=True, direct=False):
    def f(m, x):
        w = QD.dequantize_per_channel_group(m.w, m.s, m.z if zp else None, *I4, size, torch.float32)
        y = fq(F.linear(fq(x), w))
        return (y, w) if direct else y

    return Fn(f, w=W(4, 2 * size, lo=-8, hi=7), s=S(4, 2), z=torch.zeros(4, 2, dtype=torch.int8)), (
        X(3, 2 * size),
    )


@case
def group_weight():
    """int4 group-wise weight, group size 16."""
    return _group(16)


@case
def group_weight_no_zp():
    """Group-wise weight with zero_points=None."""
    return _group(16, zp=False)


@case
def group_weight_returned():
    """A group-wise weight also feeds the graph output."""
    return _group(16, direct=True)


@case
def group_activation():
    """Group-wise Q/DQ on the input and the output."""

    def p(m, x):
        a = (m.s, m.z, *I8, 4)
        return QD.dequantize_per_channel_group(QD.quantize_per_channel_group(x, *a), *a, torch.float32)

    return Fn(lambda m, x: p(m, torch.tanh(p(m, x))), s=S(4, 2), z=Z(4, 2)), (X(),)


def _affine(direct):
    def f(m, x):
        w = AO.dequantize_affine(m.w, [1, 4], m.s, m.z, torch.int8, -8, 7)
        y = fq(F.linear(fq(x), w))
        return (y, w) if direct else y

    return Fn(f, w=W(8, 8, lo=-8, hi=7), s=S(8, 2), z=Z(8, 2).to(torch.int8)), (X(),)


@case
def affine_weight():
    """torchao block-wise weight."""
    return _affine(False)


@case
def affine_activation():
    """torchao Q/DQ on input and output with quant_min and quant_max left out."""

    def p(m, x):
        a = ([1, 4], m.s, m.z, torch.int8)
        return AO.dequantize_affine(AO.quantize_affine(x, *a), *a)

    return Fn(lambda m, x: p(m, torch.tanh(p(m, x))), s=S(4, 2), z=Z(4, 2).to(torch.int8)), (X(),)


@case
def dynamic_per_tensor():
    """choose_qparams at run time."""

    def f(m, x):
        s, z = QD.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        return F.linear(
            QD.dequantize_per_tensor.tensor(QD.quantize_per_tensor.tensor(x, s, z, *I8), s, z, *I8), wdq(m)
        )

    return Fn(f, **weight()), (X(),)


@case
def dynamic_per_token():
    """Per-token asymmetric dynamic quantization."""

    def f(m, x):
        s, z = QD.choose_qparams_per_token_asymmetric(x, torch.int8)
        return F.linear(
            QD.dequantize_per_token(QD.quantize_per_token(x, s, z, *I8), s, z, *I8, torch.float32), wdq(m)
        )

    return Fn(f, **weight()), (X(),)


@case
def dynamic_affine():
    """torchao choose_qparams_affine at run time."""

    def f(m, x):
        s, z = AO.choose_qparams_affine(
            x, "ASYMMETRIC", [1, 8], torch.int8, -128, 127, 1e-7, torch.float32, torch.int8
        )
        a = ([1, 8], s, z, torch.int8, -128, 127)
        return F.linear(AO.dequantize_affine(AO.quantize_affine(x, *a), *a), wdq(m))

    return Fn(f, **weight()), (X(),)


@case
def fake_quant_aten():
    """aten.fake_quantize_per_tensor_affine ahead of a real pair."""
    return Fn(lambda m, x: fq(torch.tanh(fq(torch.fake_quantize_per_tensor_affine(x, 0.5, 0, -128, 127))))), (
        X(),
    )


@case
def fake_quant_per_channel():
    """quantized_decomposed.fake_quant_per_channel on a weight."""
    return Fn(
        lambda m, x: fq(F.linear(fq(x), QD.fake_quant_per_channel(m.w, m.s, m.z, 0, -128, 127))),
        w=X(8, 8) * 0.2,
        s=S(8),
        z=Z(8),
    ), (X(),)


def _embedding(op, lo, hi, w):
    return Fn(
        lambda m, i: fq(torch.tanh(fq(getattr(QD, op).default(m.w, m.s, None, lo, hi, i)))), w=w, s=S(6, 2)
    ), (torch.tensor([0, 5, 2]),)


@case
def embedding_byte():
    """Fused 8-bit embedding: must be left alone."""
    return _embedding("embedding_byte", -128, 127, W(6, 8))


@case
def embedding_4bit():
    """Fused packed 4-bit embedding: must be left alone."""
    return _embedding("embedding_4bit", -8, 7, W(6, 4).view(torch.uint8))


@case
def embedding_2bit():
    """Fused packed 2-bit embedding: must be left alone."""
    return _embedding("embedding_2bit", -2, 1, W(6, 2).view(torch.uint8))


# --------------------------------------------------------------------- dtypes
@case
def dtype_int16():
    """int16 activations."""
    return unary(I16)


@case
def dtype_int32():
    """int32 activations."""
    return unary((1e-6, 0, -(2**31), 2**31 - 1, torch.int32))


@case
def dtype_fp8():
    """float8_e4m3fn activations."""
    return unary((0.01, 0, -448, 448, torch.float8_e4m3fn))


@case
def float8_non_decomposed():
    """torchao's float8 Q/DQ pair."""

    def p(m, x):
        return AO.dequantize_affine_float8_non_decomposed(
            AO.quantize_affine_float8_non_decomposed(x, m.s), m.s
        )

    return Fn(lambda m, x: p(m, torch.tanh(p(m, x))), s=torch.tensor([0.01])), (X(),)


@case
def out_dtype_fp16():
    """fp16 model: every DQ has out_dtype=float16."""

    def p(x):
        return dq(q(x), out_dtype=torch.float16)

    return Fn(lambda m, x: p(torch.tanh(p(x)))), (X().half(),)


# ------------------------------------------------------------------- topology
@case
def keyword_arguments():
    """Q/DQ called with keywords; apply kwargify() after export to keep them keywords."""
    kw = dict(zip(("scale", "zero_point", "quant_min", "quant_max", "dtype"), A))

    def p(x):
        return QD.dequantize_per_tensor.default(QD.quantize_per_tensor.default(x, **kw), **kw)

    return Fn(lambda m, x: p(torch.tanh(p(x)))), (X(),)


@case
def split_two_encodings():
    """split whose two outputs have different encodings."""

    def f(m, x):
        a, b = fq(x).split(4, 1)
        return fq(torch.tanh(fq(a, FINE))), fq(torch.sin(fq(b, COARSE)))

    return Fn(f), (X(),)


@case
def topk_indices():
    """topk: values quantized, integer indices returned."""

    def f(m, x):
        v, i = fq(x).topk(3)
        return fq(v), i

    return Fn(f), (X(),)


@case
def two_ways_input():
    """One input quantized two ways for two users."""
    return Fn(lambda m, x: (fq(torch.tanh(fq(x, FINE))), fq(torch.sin(fq(x, COARSE))))), (X(),)


@case
def two_ways_activation():
    """One activation quantized two ways for two users."""

    def f(m, x):
        y = torch.neg(fq(x))
        return fq(torch.tanh(fq(y, FINE))), fq(torch.sin(fq(y, COARSE)))

    return Fn(f), (X(),)


@case
def returned_twice():
    """The same dequantized value is returned twice."""

    def f(m, x):
        y = fq(torch.tanh(fq(x)))
        return y, y

    return Fn(f), (X(),)


@case
def returned_float_and_quantized():
    """One value is returned both unquantized and quantized."""

    def f(m, x):
        y = torch.tanh(fq(x))
        return fq(y, COARSE), y

    return Fn(f), (X(),)


@case
def input_qdq_returned():
    """The whole graph is one Q/DQ pair."""
    return Fn(lambda m, x: fq(x, COARSE)), (X(),)


@case
def input_returned_raw():
    """The input is quantized for one user and returned untouched."""
    return Fn(lambda m, x: (fq(torch.tanh(fq(x, COARSE))), x)), (X(),)


@case
def input_float_and_quantized():
    """The input has one quantized user and one float user."""
    return Fn(lambda m, x: (fq(torch.tanh(fq(x, COARSE))), torch.sin(x))), (X(),)


@case
def weight_returned():
    """A dequantized per-channel weight is returned."""
    return Fn(lambda m, x: (fq(torch.tanh(fq(x))), wdq(m)), **weight()), (X(),)


@case
def unused_input():
    """The first input is never read."""
    return Fn(lambda m, unused, x: fq(torch.tanh(fq(x)))), (X(), X())


@case
def integer_input():
    """The caller passes int8 data and the graph starts with DQ."""
    return Fn(lambda m, x: fq(torch.tanh(dq(x)))), (W(4, 8, lo=-30, hi=30),)


@case
def integer_output():
    """The graph ends with Q and returns int8."""
    return Fn(lambda m, x: q(torch.tanh(fq(x)))), (X(),)


@case
def integer_arithmetic_between():
    """Integer arithmetic between Q and DQ, so the pair is not removable."""
    return Fn(lambda m, x: fq(torch.tanh(dq(q(x) + 10)))), (X(),)


@case
def mismatched_pair():
    """DQ reads the integers with another scale than Q wrote (a free multiply)."""
    return Fn(lambda m, x: fq(torch.tanh(dq(q(x, A), FINE)))), (X(),)


@case
def float_island():
    """A float op sits between two quantized ones."""
    return Fn(lambda m, x: fq(torch.tanh(fq(torch.exp(torch.sin(fq(x))))))), (X(),)


@case
def cat_mixed_encodings():
    """cat of two inputs with different encodings."""
    return Fn(lambda m, x, y: fq(torch.cat([fq(x, FINE), fq(y, COARSE)]))), (X(), X())


@case
def same_operand_twice():
    """x * x from one DQ."""

    def f(m, x):
        y = fq(x)
        return fq(y * y)

    return Fn(f), (X(),)


@case
def tied_weight():
    """One int8 weight and one encoding feed two linears."""
    return Fn(lambda m, x: fq(F.linear(fq(F.linear(fq(x), wdq(m))), wdq(m))), **weight()), (X(),)


@case
def kv_cache_float():
    """A float cache buffer is quantized on read and updated in place."""

    def f(m, x):
        new = fq(fq(m.cache) + fq(x))
        m.cache.copy_(new)
        return fq(torch.tanh(new))

    return Fn(f, cache=X()), (X(),)


@case
def kv_cache_int8():
    """An int8 cache buffer is written with index_put and dequantized on read."""

    def f(m, x, pos):
        m.cache.index_put_((pos,), q(x))
        return fq(torch.tanh(dq(m.cache)))

    return Fn(f, cache=W(4, 8, lo=-30, hi=30)), (X(1, 8), torch.tensor([2]))


@case
def dynamic_batch():
    """Control with a dynamic batch."""
    return *unary(A), dyn(0)


# ----------------------------------------------------------------- requantize
def _chain(*encodings, op=torch.neg):
    def f(m, x):
        y = op(fq(x))
        for e in encodings:
            y = fq(y, e)
        return fq(torch.tanh(y), FINE)

    return Fn(f), (X(),)


@case
def requant_dtype():
    """Control: int16 to uint8."""
    return _chain(I16, U8)


@case
def requant_same_dtype():
    """Coarse int8 to fine int8."""
    return _chain(COARSE, FINE)


@case
def requant_three():
    """Fine, coarse, fine: the middle step loses precision and must stay."""
    return _chain(FINE, COARSE, FINE)


@case
def requant_after_sigmoid():
    """A requantize straight after sigmoid."""
    return _chain(I16, U8, op=torch.sigmoid)


@case
def requant_input():
    """A requantize straight after the input."""
    return Fn(lambda m, x: fq(torch.tanh(fq(fq(x, I16), U8)))), (X(),)


@case
def requant_output():
    """A requantize straight before the output."""
    return Fn(lambda m, x: fq(fq(torch.tanh(fq(x)), I16), U8)), (X(),)


@case
def requant_two_users():
    """The requantized value has two users."""

    def f(m, x):
        y = fq(fq(torch.neg(fq(x)), I16), U8)
        return fq(torch.tanh(y), FINE), fq(torch.sin(y), FINE)

    return Fn(f), (X(),)


@case
def requant_per_channel():
    """A requantize from per-tensor to per-channel."""

    def f(m, x):
        a = (m.s, m.z, 1, *I8)
        return fq(
            torch.tanh(QD.dequantize_per_channel(QD.quantize_per_channel(fq(torch.neg(fq(x)), I16), *a), *a))
        )

    return Fn(f, s=S(8), z=Z(8)), (X(),)


# --------------------------------------------------------------- control flow
@case
def cond_body():
    """Q/DQ inside both branches of torch.cond."""
    return Fn(
        lambda m, p, x: torch.cond(
            p, lambda t: fq(torch.tanh(fq(t, COARSE))), lambda t: fq(torch.sin(fq(t))), (x,)
        )
    ), (torch.tensor(True), X())


@case
def while_body():
    """Q/DQ inside a while_loop body."""
    from torch._higher_order_ops import while_loop

    return Fn(
        lambda m, i, x: while_loop(
            lambda i, t: i < 3, lambda i, t: (i + 1, fq(torch.sin(fq(t, COARSE)))), (i, x)
        )[1]
    ), (torch.tensor(0), X())


# ---------------------------------------------------------------------- depth
@case
def deep_requant_chain():
    """520 Q/DQ pairs in a row."""
    return _chain(*[A, FINE] * 260)


@case
def residual_ladder():
    """A DQ feeding a requantize and 30 float residual blocks: 2**30 paths."""

    def f(m, x):
        y = r = fq(torch.neg(fq(x)))
        for _ in range(30):
            r = r + torch.sin(r)
        return fq(torch.tanh(fq(y, U8))), r

    return Fn(f), (X(),)


# ------------------------------------------------- prepare_pt2e / convert_pt2e
def _pt2e(model, inputs, choose, **convert):
    """``choose(node)`` gives (input spec, weight spec, output spec) kinds, or None."""
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

    def spec(dtype, observer=pt2e.MinMaxObserver, scheme=torch.per_tensor_affine, **kw):
        r = torch.iinfo(dtype)
        return QuantizationSpec(
            dtype=dtype,
            quant_min=r.min,
            quant_max=r.max,
            qscheme=scheme,
            observer_or_fake_quant_ctr=observer.with_args(eps=2**-20),
            **kw,
        )

    specs = {
        None: None,
        "i8": spec(torch.int8),
        "i16": spec(torch.int16),
        "dynamic": spec(torch.int8, pt2e.PlaceholderObserver, is_dynamic=True),
        "channel": spec(torch.int8, pt2e.PerChannelMinMaxObserver, torch.per_channel_symmetric, ch_axis=0),
    }

    class Chosen(Quantizer):
        def annotate(self, gm):
            for n in gm.graph.nodes:
                if n.op == "call_function" and (kinds := choose(n)):
                    i, w, o = (specs[k] for k in kinds)
                    ins = {a: w if a.op == "get_attr" else i for a in n.all_input_nodes}
                    n.meta["quantization_annotation"] = QuantizationAnnotation(
                        input_qspec_map=ins, output_qspec=o, _annotated=True
                    )
            return gm

        def validate(self, gm):
            pass

    prepared = prepare_pt2e(torch.export.export(model.eval(), inputs).module(check_guards=False), Chosen())
    prepared(*inputs)
    return convert_pt2e(prepared, **convert), inputs


def _mlp():
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh(), nn.Linear(8, 8, bias=False))


def _is_linear(n):
    return n.target == ATEN.linear.default


@case
def pt2e_static():
    """Control: convert_pt2e output, static int8."""
    return _pt2e(_mlp(), (X(),), lambda n: ("i8", "channel", "i8"))


@case
def pt2e_unfolded():
    """convert_pt2e(fold_quantize=False)."""
    return _pt2e(_mlp(), (X(),), lambda n: ("i8", "channel", "i8"), fold_quantize=False)


@case
def pt2e_dynamic():
    """convert_pt2e output, dynamic int8."""
    return _pt2e(_mlp(), (X(),), lambda n: _is_linear(n) and ("dynamic", "channel", None))


@case
def pt2e_mixed_precision():
    """convert_pt2e output: one input read as int16 by tanh and as int8 by sin."""
    model = Fn(lambda m, x: (torch.tanh(x), torch.sin(x)))
    return _pt2e(
        model, (X(),), lambda n: ("i16", None, "i16") if n.target == ATEN.tanh.default else ("i8", None, "i8")
    )


@case
def pt2e_float_residual():
    """convert_pt2e output: only linear is quantized and the skip path stays float."""
    model = Fn(lambda m, x: m.fc(x) + x, fc=nn.Linear(8, 8, bias=False))
    return _pt2e(model, (X(),), lambda n: _is_linear(n) and ("i8", "channel", "i8"))


@case
def torchao_8da4w():
    """torchao quantize_: dynamic int8 activations, int4 group-wise weights."""
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    model = nn.Sequential(nn.Linear(32, 8, bias=False))
    quantize_(
        model, Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(16))
    )
    return model, (X(4, 32),)


# ---------------------------------------------------------------------- norms
def _norm(name, doc, fn, shape=(2, 6, 4, 4), n=6, dims=(), prep=lambda x: x, dtype=torch.float32):
    def build():
        module = Fn(fn, w=nn.Parameter(X(n)), b=nn.Parameter(X(n))).to(dtype)
        return module, (prep(X(*shape)).to(dtype),), dyn(*dims) if dims else None

    build.__name__, build.__doc__ = name, doc
    globals()[name] = case(build)


def _native_gn(m, x):
    return ATEN.native_group_norm(x, m.w, m.b, 2, 6, 16, 3, 1e-5)


for _p, _op, _n in (
    ("gn", lambda x, *a, **k: F.group_norm(x, 3, *a, **k), 6),
    ("ln", lambda x, *a, **k: F.layer_norm(x, (4,), *a, **k), 4),
):

    def _add(name, doc, fn=lambda op, m, x: op(x, m.w, m.b), _op=_op, **kw):
        _norm(f"{_p}_{name}", doc, lambda m, x: fn(_op, m, x), n=_n, **kw)

    _add("affine", "Control: weight, bias and the default eps.")
    _add("no_affine", "No weight and no bias.", lambda op, m, x: op(x))
    _add("weight_only", "Weight without bias.", lambda op, m, x: op(x, m.w))
    _add(
        "keywords",
        "Keyword arguments; apply kwargify() after export.",
        lambda op, m, x: op(x, weight=m.w, bias=m.b, eps=1e-3),
    )
    _add(
        "eps_1e3",
        "eps=1e-3 on a small-variance input.",
        lambda op, m, x: op(x, m.w, m.b, 1e-3),
        prep=lambda x: x * 1e-3,
    )
    _add("eps_zero", "eps=0.", lambda op, m, x: op(x, m.w, m.b, 0.0))
    _add("small_variance", "Default eps (1e-5) on an input with std 1e-3.", prep=lambda x: x * 1e-3)
    _add("large_mean", "Mean 1000 and std 1: E[x^2] - E[x]^2 would cancel.", prep=lambda x: x + 1000)
    _add("rank3", "Rank 3.", shape=(2, 6, 4))
    _add("rank5", "Rank 5.", shape=(2, 6, 2, 3, 4))
    _add("dynamic_batch", "Dynamic batch without affine.", lambda op, m, x: op(x), dims=(0,))
    _add("dynamic_spatial", "Dynamic spatial size.", shape=(2, 6, 5, 4), dims=(2, 3) if _p == "gn" else (2,))
    _add(
        "channels_last",
        "channels_last input.",
        prep=lambda x: x.contiguous(memory_format=torch.channels_last),
    )
    _add("fp16", "fp16.", dtype=torch.float16)
    _add(
        "fp16_large",
        "fp16 with std 400: the variance overflows fp16.",
        prep=lambda x: x * 400,
        dtype=torch.float16,
    )
    _add("bf16", "bf16.", dtype=torch.bfloat16)

_norm("gn_native_stats", "native_group_norm with mean and rstd returned.", _native_gn)
_norm(
    "ln_native_stats",
    "native_layer_norm with mean and rstd returned.",
    lambda m, x: ATEN.native_layer_norm(x, [4], m.w, m.b, 1e-5),
    n=4,
)
_norm(
    "gn_in_cond",
    "GroupNorm inside torch.cond.",
    lambda m, x: torch.cond(
        x.abs().sum() > 0, lambda t: F.group_norm(t, 3, m.w, m.b), lambda t: t.sin(), (x,)
    ),
)
_norm(
    "gn_eps_omitted",
    "torch.group_norm(x, 3) at std 1e-3: eps is absent from the node.",
    lambda m, x: torch.group_norm(x, 3),
    prep=lambda x: x * 1e-3,
)
_norm(
    "ln_eps_omitted",
    "torch.layer_norm(x, [4]) at std 1e-3: eps is absent from the node.",
    lambda m, x: torch.layer_norm(x, [4]),
    prep=lambda x: x * 1e-3,
)
_norm("gn_twice", "Two GroupNorms in a row.", lambda m, x: F.group_norm(F.group_norm(x, 3), 2, m.w, m.b))
_norm("rms_no_weight", "RMSNorm without weight.", lambda m, x: F.rms_norm(x, (4,), None, 1e-6))
_norm(
    "rms_fp16_large",
    "RMSNorm in fp16 with std 400.",
    lambda m, x: F.rms_norm(x, (4,), m.w),
    n=4,
    prep=lambda x: x * 400,
    dtype=torch.float16,
)
_norm(
    "rms_dynamic_batch",
    "RMSNorm with a dynamic batch.",
    lambda m, x: F.rms_norm(x, (4,), m.w),
    n=4,
    dims=(0,),
)
_norm(
    "in_affine", "InstanceNorm with weight and bias.", lambda m, x: F.instance_norm(x, weight=m.w, bias=m.b)
)
_norm("in_dynamic_batch", "InstanceNorm with a dynamic batch.", lambda m, x: F.instance_norm(x), dims=(0,))
_norm(
    "in_fp16_large",
    "InstanceNorm in fp16 with std 400.",
    lambda m, x: F.instance_norm(x),
    prep=lambda x: x * 400,
    dtype=torch.float16,
)

NORM_CASES = [name for name in CASES if name.startswith(("gn_", "ln_", "rms_", "in_"))]
QDQ_CASES = [name for name in CASES if name not in NORM_CASES]
