"""Inputs for every collective, what numpy says that it returns, and a program that makes the calls."""

from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

from tests.support import LEAF_SPINE, returned

BF16, FP8 = np.dtype(ml_dtypes.bfloat16), np.dtype(ml_dtypes.float8_e4m3fn)
FLOATS = [np.dtype(each) for each in ("float32", "float16", BF16, "float64")]
REDUCIBLE = FLOATS + [np.dtype(each) for each in ("int8", "uint8", "int32", "int64", "uint64")]
ONLY_MOVED = [np.dtype(each) for each in (FP8, "bool", "complex64", ">i4", "S3", "M8[s]", "i2,f4")]
OPS = ["sum", "prod", "min", "max", "avg"]
REDUCING = ["allreduce", "reduce", "reduce_scatter"]
ROOTED = ["reduce", "broadcast", "gather", "scatter"]
HOSTS = ["ring", "tree", "halving-doubling", "direct"]
ALGORITHMS = {
    **{name: ["switch", *HOSTS] for name in (*REDUCING, "broadcast", "allgather", "barrier")},
    "gather": HOSTS,
    "scatter": HOSTS,
    "alltoall": ["ring", "direct"],
    "dispatch": ["switch", "direct"],
    "combine": ["switch", "direct"],
}
EVERY_PAIR = [(name, algo) for name, algos in ALGORITHMS.items() for algo in algos]
TENSOR_PAIRS = [pair for pair in EVERY_PAIR if pair[0] not in ("barrier", "dispatch", "combine")]
FABRICS = {
    "one switch": {},
    "planes": {"shape.planes": 3},
    "leaf-spine": LEAF_SPINE,
    "one slot": LEAF_SPINE | {"switch.reduce_slots": 1},
}


@dataclass
class Call:
    collective: str
    algo: str | None
    inputs: list
    options: dict
    strided: bool = False

    def __str__(self):
        x = self.inputs[0][0] if self.collective == "alltoall" else self.inputs[0]
        return f"{self.collective} by {self.algo} of {len(self.inputs)} x {x.dtype}{x.shape} {self.options}"


def any_bits(rng, shape, dtype):
    count = int(np.prod(shape)) * dtype.itemsize
    return (
        rng.integers(2 if dtype.kind == "b" else 256, size=count, dtype=np.uint8).view(dtype).reshape(shape)
    )


def operands(rng, shape, dtype, op, specials):
    """Floats whose sums and products are exact in any order; integers that wrap."""
    if dtype.kind in "iu":
        values = any_bits(rng, shape, dtype)
        # The sum behind a mean has to fit in 64 bits.
        return values >> 5 if op == "avg" and dtype.itemsize == 8 else values | (op == "prod")
    choices = [1, -1, 1, -1, 2, -0.5] if op == "prod" else range(-12, 13)
    values = rng.choice(np.array(choices, float), shape)
    if specials:
        values = np.where(rng.random(shape) < 0.1, rng.choice([np.nan, np.inf, -np.inf, 0], shape), values)
    return values.astype(dtype)


def make_call(rng, collective, algo, ranks, shape, dtype, op="sum", specials=True, strided=False):
    options = {"root": int(rng.integers(ranks))} if collective in ROOTED else {}
    shape = (ranks, *shape) if collective in ("scatter", "reduce_scatter") else shape
    if collective == "alltoall":
        lengths = rng.integers(3, size=(ranks, ranks)) * rng.integers(1, 3, size=(ranks, ranks))
        inputs = [[any_bits(rng, (n, *shape), dtype) for n in row] for row in lengths]
    elif collective in REDUCING:
        whole = operands(rng, (ranks, *shape), dtype, op, specials)
        inputs, options["op"] = [whole[rank, ...] for rank in range(ranks)], op
    else:
        inputs = [any_bits(rng, shape, dtype) for _ in range(ranks)]
    return Call(collective, algo, inputs, options, strided)


def reduced(inputs, op):
    whole, dtype = np.array(inputs), inputs[0].dtype
    if dtype.kind in "iu" and op == "avg":
        totals = whole.astype(object).reshape(len(whole), -1).sum(axis=0)
        means = [abs(total) // len(whole) * (-1 if total < 0 else 1) for total in totals]
        return np.array(means, dtype).reshape(whole.shape[1:])
    wide = whole if dtype.kind in "iu" else whole.astype(float)
    with np.errstate(all="ignore"):
        return np.asarray(getattr(np, "mean" if op == "avg" else op)(wide, axis=0)).astype(dtype)


def expected(call):
    """What each rank gets."""
    xs, name, root = call.inputs, call.collective, call.options.get("root")
    ranks = range(len(xs))
    if name == "alltoall":
        return [[row[rank] for row in xs] for rank in ranks]
    if name in REDUCING:
        whole = reduced(xs, call.options["op"])
    else:
        whole = xs[root] if name in ("broadcast", "scatter") else np.array(xs, xs[0].dtype)
    if name in ("scatter", "reduce_scatter"):
        return [whole[rank, ...] for rank in ranks]
    return [None if name in ("reduce", "gather") and rank != root else whole for rank in ranks]


def with_gaps(x):
    """The same values in Fortran order, with every other element unused."""
    room = np.zeros((*x.shape[::-1], 2), x.dtype)[..., 0].T
    room[...] = x
    return room


async def make_calls(calls, xpu):
    """Also holds each call to returning new, writable arrays and leaving its input alone."""
    results = []
    for call in calls:
        given, many = call.inputs[xpu.rank], call.collective == "alltoall"
        xs = [with_gaps(x) if call.strided else x for x in (given if many else [given])]
        before = [x.tobytes() for x in xs]
        got = await getattr(xpu, call.collective)(xs if many else xs[0], algo=call.algo, **call.options)
        assert [x.tobytes() for x in xs] == before, str(call)
        for y in got if many else [] if got is None else [got]:
            assert isinstance(y, np.ndarray) and y.flags.writeable, str(call)
            assert not any(np.shares_memory(x, y) for x in xs), str(call)
        results.append(got)
    return results


def assert_same(got, wanted, note="", bits=True):
    if wanted is None or isinstance(wanted, list):
        assert type(got) is type(wanted), note
        for one, other in zip(got or [], wanted or [], strict=True):
            assert_same(one, other, note, bits)
        return
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), note
    if bits or got.dtype.kind in "iu":
        assert got.tobytes() == wanted.tobytes(), note
    else:
        np.testing.assert_array_equal(got.astype(float), wanted.astype(float), note)


def check_calls(run, calls, fabric=(), **options):
    """`run` is `fabriclab.run` or `fabric.run`."""
    settings = {"shape.xpus": len(calls[0].inputs), **dict(fabric)}
    result = run("plain", partial(make_calls, calls), set=settings, **options)
    for call, got in zip(calls, zip(*returned(result), strict=True), strict=True):
        assert_same(list(got), expected(call), str(call), bits=call.collective not in REDUCING)
    return result


def job_of(collective, **options):
    """The built-in job, with those of the options that this collective takes."""
    unused = {"size", "dtype"} if collective == "barrier" else set()
    if collective not in ("reduce", "broadcast", "gather", "scatter"):
        unused.add("root")
    return {"collective": collective} | {key: value for key, value in options.items() if key not in unused}
