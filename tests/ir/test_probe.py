"""A condition must hold only for sizes at which the code that it came from decides alike."""

import itertools
import random

import pytest

from fuser.ir.index import as_expr, size
from fuser.ir.probe import Probe, expression_of
from fuser.runtime.expressions import evaluator, predicate

SIZES = size("rows", 0), size("cols", 2)


def random_heuristic(seed):
    """Returns its decisions, and a number that it computed."""

    def decide(*numbers):
        rng, numbers, decisions = random.Random(seed), [*numbers, 3, 8], []
        for _ in range(7):
            a, b = rng.choice(numbers), rng.choice(numbers)
            divisor = rng.choice([2, 3, 4, max(b, 1)])
            numbers.append(rng.choice([a + b, a - b, a * b, a // divisor, a % divisor, -a, 5 - a]))
            last = numbers[-1]
            questions = [lambda x: x < 9, lambda x: 4 >= x, lambda x: x == 1, bool]  # noqa: SIM300
            questions += [lambda x: max(x, 0).bit_length(), lambda x: int(x % 3), lambda x: None]
            decisions.append(rng.choice(questions)(last))
        return decisions, numbers[-1]

    return decide


@pytest.mark.parametrize("seed", range(60))
def test_a_condition_holds_only_where_the_same_path_is_taken(seed):
    decide, served = random_heuristic(seed), 0
    for example in (0, 2), (7, 12), (30, 5):
        probe = Probe(dict(zip(SIZES, example)))
        decisions, number = decide(*(probe(variable.expr) for variable in SIZES))
        serves, value = predicate(SIZES, probe.condition), evaluator(SIZES, [as_expr(expression_of(number))])
        assert serves(*example)
        for sizes in itertools.product(range(33), range(2, 20)):
            if serves(*sizes):
                served += 1
                assert (decisions, *value(*sizes)) == decide(*sizes)
    assert served >= 3


def test_notes_on_one_size_become_an_interval():
    rows = SIZES[0]
    probe = Probe({rows: 300})
    count = probe(rows.expr)
    assert 3 * (count // 4) > 6 and (count + 127) // 128 < 9 and count.bit_length() == 9 and count != 0
    assert set(probe.condition) == {rows.expr - 256, 511 - rows.expr}


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [(lambda n: n / 4, "divide_up"), (lambda n: n < 1e3, "only integers"), (hash, "plain value")],
)
def test_a_schedulers_mistake_names_its_remedy(mistake, advice):
    with pytest.raises(TypeError, match=advice):
        mistake(Probe({SIZES[0]: 300})(SIZES[0].expr))
