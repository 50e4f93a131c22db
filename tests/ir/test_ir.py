"""Small traces, written by hand."""

import itertools
import traceback

import pytest
import torch

from tests.ir.joint_checker import check_joint
from tracesplit import TraceSplitError
from tracesplit.ir import (
    Joint,
    Layout,
    Modes,
    Op,
    Origin,
    Trace,
    Value,
    View,
    dataflow,
    interpreter,
)
from tracesplit.ir.checker import check
from tracesplit.ir.inplace import candidates, in_place
from tracesplit.ir.modes import Diverged
from tracesplit.ir.names import Names
from tracesplit.ir.nodes import Expectation, signature
from tracesplit.ir.randomness import RNG, Draws, keyed

pytestmark = pytest.mark.only_on("cpu")

aten = torch.ops.aten
SQUARE = Layout.contiguous((16, 16), torch.float32, torch.device("cpu"))


def value(name, layout=SQUARE):
    return Value(name, layout, layout.span)


x, y, z, seed = map(value, ("x", "y", "z", "seed"))
sine = Op(aten.sin.default, (x.whole,), results=y)
product = Op(aten.mul.Tensor, (y.whole, x.whole), results=z)
doubling = Op(aten.mul_.Scalar, (y.whole, 2), writes=((y, z),))


def trace_of(ops, inputs=(x,), returns=(z,)):
    return Trace("run", {"inputs": tuple(inputs)}, (RNG,), tuple(ops), (tuple(returns),))


def printed(ops, inputs, returns, rng):
    return trace_of(ops, inputs, returns).function(list(inputs.values()), rng)


def interpreted(ops, inputs, returns, rng):
    return list(map(interpreter.run(ops, inputs, returns, rng).get, returns))


RUNNERS = pytest.mark.parametrize("run", [printed, interpreted])


@pytest.mark.parametrize("stride", list(itertools.product((0, 1, 3, 4, 5), repeat=2)))
def test_a_layouts_span_and_density_are_those_of_its_addresses(stride):
    layout = SQUARE._replace(shape=(3, 4), stride=stride)
    addresses = sorted(i * stride[0] + j * stride[1] for i in range(3) for j in range(4))
    assert layout.span == 4 * (addresses[-1] + 1)
    assert layout.is_dense == (addresses == list(range(12)))


def test_producers_readers_and_last_uses():
    ops = [sine, product]
    assert dataflow.producers(ops) == {y: sine, z: product}
    assert dataflow.readers(ops) == {x: [sine, product], y: [product]}
    assert dataflow.last_uses(ops) == {x: 1, y: 1, z: 1}
    assert dataflow.dead_after(ops, kept={z}) == [[], [y, x]]


@RUNNERS
def test_views_and_writes_give_eagers_result(run):
    flipped = View(z, SQUARE._replace(shape=(16, 15), stride=(1, 16)), offset=64)
    total = value("total", Layout.contiguous((16,), SQUARE.dtype, SQUARE.device))
    ops = [sine, doubling, Op(aten.sum.dim_IntList, (flipped, [1]), results=total)]
    data = torch.randn(16, 16)
    assert torch.equal(*run(ops, {x: data}, [total], None), (data.sin() * 2)[1:].t().sum(1))


@RUNNERS
def test_modes_nest_around_the_op(run):
    whole = value("whole", SQUARE._replace(dtype=torch.int64))
    wide = value("wide", SQUARE._replace(dtype=torch.float64, stride=(1, 16)))
    modes = Modes(default_dtype=torch.float64, checks_layouts=True)
    op = Op(aten.sin.default, (whole.whole,), results=wide, modes=modes)
    data = torch.arange(256).view(16, 16)
    (result,) = run([op], {whole: data}, [wide], None)
    assert torch.equal(result, data.double().sin()) and result.stride() == (1, 16)
    assert torch.get_default_dtype() is torch.float32


@RUNNERS
def test_a_value_that_python_read_is_checked(run):
    op = Op(aten.equal.default, (x.whole, y.whole), modes=Modes(expects=Expectation(3, "True")))
    run([op], {x: torch.ones(16, 16), y: torch.ones(16, 16)}, [x], None)
    with pytest.raises(Diverged) as raised:
        run([op], {x: torch.ones(16, 16), y: torch.zeros(16, 16)}, [x], None)
    assert (raised.value.index, raised.value.actual) == (3, "False")


def test_a_rerun_repeats_a_draw_and_advances_no_generator():
    noise = Op(aten.rand_like.default, (x.whole,), results=y, generator=0)
    again = keyed(noise, is_rerun=True).replace(results=z)
    torch.manual_seed(3)
    rng = Draws([torch.default_generator])
    first, second = printed([keyed(noise), again], {x: torch.ones(16, 16)}, [y, z], rng)
    following = torch.rand(1)
    torch.manual_seed(3)
    assert torch.equal(first, torch.rand(16, 16)) and torch.equal(first, second)
    assert torch.equal(following, torch.rand(1))


def test_an_in_place_form_writes_over_its_operand():
    assert candidates(product) == [y.whole, x.whole]
    assert candidates(product.with_modes(grad_enabled=True)) == []
    left, right = torch.randn(2, 16, 16)
    expected = left * right
    op = in_place(product.replace(reuse=y.whole))
    (result,) = printed([op], {y: left, x: right}, [z], None)
    assert result is left and torch.equal(result, expected)


def test_a_long_function_runs_in_pieces_and_its_errors_name_the_right_line():
    values = [x, *(value(f"v{number}") for number in range(3000))]
    ops = [Op(aten.add.Scalar, (a.whole, 1), results=b) for a, b in itertools.pairwise(values)]
    (result,) = printed(ops, {x: torch.zeros(16, 16)}, values[-1:], None)
    assert torch.equal(result, torch.full((16, 16), 3000.0))
    ops[2500] = ops[2500].replace(target=aten.select.int, args=(values[2500].whole, 5, 0))
    trace = trace_of(ops, [x], values[-1:])
    with pytest.raises(IndexError) as raised:
        trace.function([torch.zeros(16, 16)], None)
    assert traceback.extract_tb(raised.tb)[-1].line.startswith("v2500 = aten.select.int(v2499")


def test_signatures_tell_apart_the_numbers_that_promote_differently():
    def scaling(number, exact_floats=True):
        return signature(Op(aten.mul.Scalar, (x.whole, number)), exact_floats)

    assert len({scaling(1), scaling(1.0), scaling(True), scaling(0.3), scaling(0.4)}) == 5
    assert scaling(0.3, exact_floats=False) == scaling(0.4, exact_floats=False)


def test_users_text_stays_text():
    names = Names()
    made = [names.fresh(hint) for hint in ("a.b", "a b", "class", "0", "torch", "")]
    assert len(set(made)) == 6 and all(name.isidentifier() for name in made)
    assert {"class", "torch"}.isdisjoint(made)
    op = sine.replace(origin=Origin("m\nraise SystemExit", "f\nraise SystemExit:1"))
    assert torch.equal(*printed([op], {x: torch.zeros(16, 16)}, [y], None), torch.zeros(16, 16))


@pytest.mark.parametrize(
    ("ops", "problem"),
    [
        ([product], "y is read where it is not available"),
        ([sine], "z is read where it is not available"),
        ([sine, sine, product], "y is defined twice"),
        ([Op(aten.neg_.default, (x.whole,), writes=((x, z),))], "x belongs to the caller"),
    ],
)
def test_the_checker_names_a_fault_in_a_trace_and_in_a_joint_trace(ops, problem):
    with pytest.raises(TraceSplitError, match=problem):
        check(trace_of(ops))
    with pytest.raises(TraceSplitError, match=problem):
        check_joint(Joint((x,), tuple(ops), (z,), (), (), (), ()))


def test_only_a_joint_trace_may_read_a_version_that_was_overwritten():
    ops = (sine, doubling)
    check_joint(Joint((x,), ops, (y,), (), (), (), ()))
    with pytest.raises(TraceSplitError, match="y is read where"):
        check(trace_of(ops, returns=(y,)))


def test_forward_cannot_read_a_cotangent():
    early = Op(aten.sin.default, (seed.whole,), results=y)
    check_joint(Joint((x,), (), (), (seed,), (early,), ((y.whole,),), ((x,),)))
    with pytest.raises(TraceSplitError, match="seed is read where"):
        check_joint(Joint((x,), (early,), (y,), (seed,), (), (), ()))


def test_the_interpreter_gives_a_result_its_own_shape_where_it_overwrites_an_operand():
    x = torch.randn(6, 4)
    flat, split = (Layout.of(each) for each in (x, x.view(2, 3, 4)))
    given, result = Value("given", flat, x.nbytes), Value("result", split, x.nbytes)
    operand = View(given, split)
    op = in_place(Op(torch.ops.aten.sin.default, (operand,), results=result, reuse=operand))
    made = interpreter.run([op], {given: x}, [result], Draws(()))[result]
    assert torch.equal(made, x.sin().view(2, 3, 4))
