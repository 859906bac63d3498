"""Shapes that eager refuses and tracing doesn't. The simulator would report a stray access."""

import pytest
import torch
import torch.nn.functional as F

import fuser


def assigned(x, index, values):
    x[index] = values
    return x


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


def mask(*shape):
    return torch.ones(shape, dtype=torch.bool)


R, A = torch.randn, torch.arange
# A function, arguments that fit, and arguments that don't.
CASES = {
    "slice_scatter": (lambda x, v: x.slice_scatter(v.cumsum(0), 0, 2, 4), (R(5), R(2)), (R(5), R(40))),
    "select_scatter": (lambda x, v: x.select_scatter(v, 0, 1), (R(4, 9), R(9)), (R(4, 9), R(3))),
    "diagonal_scatter": (torch.diagonal_scatter, (R(4, 4), R(4)), (R(4, 4), R(2))),
    "index_put": (assigned, (R(9), A(8), R(8)), (R(9), A(8), R(3))),
    "index_put's type": (assigned, (R(9), A(8), R(8)), (R(9), A(8), R(8).double())),
    "mask": (lambda x, m: assigned(x, m, 1.0), (R(2, 9), mask(2, 9)), (R(2, 9), mask(2, 3))),
    "mask of one row": (lambda x, m: assigned(x, m, 1.0), (R(2, 9), mask(2, 9)), (R(2, 9), mask(1, 9))),
    "index_add": (lambda x, i, v: x.index_add(0, i, v), (R(3, 6), A(2), R(2, 6)), (R(3, 6), A(2), R(2, 4))),
    "index_copy": (lambda x, i, v: x.index_copy(0, i, v), (R(9), A(8), R(8)), (R(9), A(8), R(3))),
    "index_select": (lambda x, i: x.index_select(0, i), (R(3, 4), ids(2)), (R(3, 4), ids(2, 2))),
    "put": (torch.put, (R(9), A(8), R(8)), (R(9), A(8), R(3))),
    "cross_entropy": (F.cross_entropy, (R(2, 3, 6, 7), ids(2, 6, 7)), (R(2, 3, 6, 7), ids(2, 4, 5))),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_eagers_error_is_raised_also_after_a_call_that_fits(name, dynamic):
    fn, good, bad = CASES[name]
    compiled = torch.compile(
        lambda *args: fn(*args), backend="fuser", dynamic=dynamic, options={"target": "sim"}
    )
    with fuser.profile() as seen:
        torch.testing.assert_close(compiled(*map(torch.clone, good)), fn(*map(torch.clone, good)))
    assert seen.launches
    with pytest.raises((RuntimeError, IndexError)) as eager:
        fn(*bad)
    with pytest.raises(eager.type) as ours:
        compiled(*bad)
    assert str(ours.value) == str(eager.value)
