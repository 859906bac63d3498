import copy
import io
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.exc import FailOnRecompileLimitHit

import fuser
from fuser.errors import OptionError
from tests.support import DEVICE

SHIFT = 1.0


def randn(*shape, **keywords):
    return torch.randn(shape, device=DEVICE, **keywords)


def check(compiled, eager, *args, **kwargs):
    with fuser.profile() as seen:
        actual = compiled(*args, **kwargs)
    assert seen.launches
    torch.testing.assert_close(actual, eager(*args, **kwargs), atol=1e-5, rtol=1e-5)
    return actual


def check_function(compiled, *args, **kwargs):
    return check(compiled, compiled.__wrapped__, *args, **kwargs)


class Scale(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.weight = nn.Parameter(randn(width))
        self.register_buffer("bias", randn(width))
        self.power, self.activation = 2, nn.ReLU()

    def forward(self, x):
        y = self.activation(x * self.weight + self.bias) ** self.power + SHIFT
        return y * 3 if self.training else y


class Decorated(Scale):
    @fuser.jit
    def forward(self, x):
        return super().forward(x)


@pytest.fixture(params=["decorated forward", "whole module"])
def make(request):
    return Decorated if request.param == "decorated forward" else lambda *args: fuser.jit(Scale(*args))


def check_module(module, x):
    return check(module, lambda x: Scale.forward(module, x), x)


@fuser.jit
def nested(batch, *rest, scale=2.0, flip=False):
    """Documented."""
    y = batch["x"][0] * scale + batch["x"][1] + sum(rest)
    return {"y": -y if flip else y, "pair": (y.relu(), 3)}


def test_keywords_containers_and_scalars():
    batch = {"x": [randn(4, 8), randn(8)]}
    check_function(nested, batch)
    check_function(nested, batch, randn(8), 3, flip=True)
    for scale in 0.5, 0.25, -7.0, 3, 4:
        check_function(nested, batch=batch, scale=scale)


def test_a_function_keeps_its_identity():
    assert (nested.__name__, nested.__doc__) == ("nested", "Documented.")
    assert copy.deepcopy(nested) is nested


def test_options_reach_the_compiler(capsys):
    @fuser.jit(dump="cuda", mode="max-autotune")
    def function(x):
        return x.sin() + 1

    check_function(function, randn(8))
    assert "__global__" in capsys.readouterr().err


def test_mistakes_show_at_once():
    for options in {"fallbak": False}, {"dynamic": "yes"}, {"mode": "fast"}:
        with pytest.raises(OptionError):
            fuser.jit(**options)
    for not_a_function in Scale, "sim":
        with pytest.raises(TypeError, match="takes a function"):
            fuser.jit(not_a_function)
    patched = Scale()
    patched.forward = torch.sin
    with pytest.raises(TypeError, match=r"pass module\.forward"):
        fuser.jit(patched)
    with pytest.raises(TypeError, match="lazy module"):
        fuser.jit(nn.LazyLinear(3))


def test_static_and_class_methods():
    class Holder:
        factor = 3
        double = fuser.jit(staticmethod(lambda x: x * 2 + 1))
        scaled = fuser.jit(classmethod(lambda cls, x: x * cls.factor + 1))

    check(Holder().double, lambda x: x * 2 + 1, randn(8))
    check(Holder.scaled, lambda x: x * 3 + 1, randn(8))


def test_data_dependent_control_flow():
    def norm(x):  # on Python 3.14 Dynamo skips the frame with the loop, and compiles only those that it calls
        return x.abs().sum()

    @fuser.jit
    def function(x):
        while norm(x) < 20:
            x = x * 2
        return x.sin() if x.sum() > 0 else x.cos()

    x = randn(8)
    for value in x, -x, 100 * x:
        check_function(function, value)


def test_changed_closures_and_defaults_count():
    factor = 2

    def helper(x, offset=1):
        return x * factor + offset

    function, x = fuser.jit(lambda x: helper(x)), randn(8)
    check_function(function, x)
    factor = 3
    check_function(function, x)
    helper.__defaults__ = (5,)
    check_function(function, x)


def test_no_change_to_a_module_gives_a_stale_answer(make, monkeypatch):
    module, x = make(), randn(4, 8)
    changes = [
        lambda: None,
        module.eval,
        lambda: setattr(module, "power", 3),
        lambda: monkeypatch.setitem(globals(), "SHIFT", 5.0),
        lambda: setattr(module, "weight", nn.Parameter(randn(8))),
        lambda: module.load_state_dict(Scale().state_dict()),
        lambda: setattr(module.weight, "data", randn(4, 1)),
        lambda: setattr(module, "activation", nn.Tanh()),
        module.double,
    ]
    for change in changes:
        change()
        check_module(module, x)


def test_grad_mode_and_frozen_parameters_count(make):
    module, x = make(), randn(4, 8)
    with torch.no_grad():
        assert not check_module(module, x).requires_grad
    gradients = [torch.autograd.grad(y.sum(), module.weight) for y in (module(x), Scale.forward(module, x))]
    torch.testing.assert_close(*gradients)
    module.requires_grad_(False)
    assert not check_module(module, x).requires_grad
    module.requires_grad_(True)
    assert check_module(module, x).requires_grad


def test_autocast_counts():
    function, x = fuser.jit(lambda x: (x @ x).relu() * 2, matmul="library"), randn(8, 8)
    for enabled, dtype in (False, torch.float32), (True, torch.bfloat16), (False, torch.float32):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=enabled):
            assert check_function(function, x).dtype == dtype


def test_hooks_added_after_compiling_run_until_removed(make):
    module, x, calls = make(), randn(4, 8), []
    plain = check_module(module, x)
    with module.register_forward_hook(lambda *_: calls.append("outer")):
        module(x), module(x)
    with module.activation.register_forward_hook(lambda _, args, output: output + 1):
        assert not torch.allclose(check_module(module, x), plain)
    torch.testing.assert_close(module(x), plain)
    assert calls == ["outer"] * 2


def test_a_module_stays_a_module():
    eager = nn.Sequential(Scale(), nn.LayerNorm(8, device=DEVICE))
    compiled, x = fuser.jit(fuser.jit(eager)), randn(4, 8)
    assert isinstance(compiled, nn.Sequential) and repr(compiled) == repr(eager) and compiled[0] is eager[0]
    assert list(compiled.state_dict()) == list(eager.state_dict())
    eager.eval()
    assert not compiled.training
    check(compiled, eager, x)
    with fuser.profile() as seen:
        eager(x)
    assert not seen.launches


def saved_and_loaded(module):
    file = io.BytesIO()
    torch.save(module, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_compiled_and_independent(make, clone):
    module, x = make(), randn(4, 8)
    module.itself = [module]
    before = check_module(module, x)
    twin = clone(module)
    assert twin.itself[0] is twin and list(twin.state_dict()) == ["weight", "bias"]
    torch.testing.assert_close(check_module(twin, x), before)
    twin.bias += 1
    check_module(twin, x)
    torch.testing.assert_close(module(x), before)


def test_twenty_differently_shaped_instances_all_stay_compiled(make):
    modules = [make(width) for width in range(2, 22)]
    with torch.no_grad():
        for module in modules:
            check_module(module, randn(3, len(module.bias)))
        with torch.compiler.set_stance("fail_on_recompile"):
            for module in modules:
                check_module(module, randn(3, len(module.bias)))


def test_many_threads_from_the_first_call_on():
    module, together = Decorated(), threading.Barrier(10, timeout=60)

    def work(number):
        together.wait()
        for rows in 2, 2 + number % 3:
            x = randn(rows, 8)
            check_module(module, x).sum().backward()

    with ThreadPoolExecutor(10) as pool:
        list(pool.map(work, range(10)))


def test_a_compiled_function_runs_while_another_thread_compiles():
    function, x = fuser.jit(lambda x: x.sin() + 1), randn(8)
    check_function(function, x)

    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(check_module, Decorated(), x)
        while not compiling.done():
            check_function(function, x)
        compiling.result()


def test_dynamic_compiles_once_for_all_sizes():
    function = fuser.jit(lambda x: x.cos() * 2, dynamic=True)
    check_function(function, randn(5, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_function(function, randn(9, 3))


COMPILERS = {
    "jit": lambda function, **options: fuser.jit(function, **options),
    "torch.compile": lambda function, **options: torch.compile(function, backend="fuser", options=options),
}


def call_with_three_words(compile):
    function = compile(lambda x, word: x * len(word) + 1)
    with torch._dynamo.config.patch(recompile_limit=2):
        for word in "a", "bb", "ccc":
            x = randn(8)
            torch.testing.assert_close(function(x, word), x * len(word) + 1)


@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_recompile_limit_raises_only_with_fallback_off(compiler):
    with pytest.raises(FailOnRecompileLimitHit):
        call_with_three_words(lambda function: COMPILERS[compiler](function, fallback=False))
    torch.compiler.reset()
    with fuser.profile() as seen:
        call_with_three_words(lambda function: COMPILERS[compiler](function, fallback=True))
    assert len(seen.launches) == 2
    torch.compiler.reset()
    call_with_three_words(lambda function: torch.compile(function, backend="eager"))  # is left alone


@pytest.mark.parametrize("compiler", COMPILERS)
def test_dynamos_recompiles_are_dumped_with_their_cause(compiler, capsys):
    function = COMPILERS[compiler](lambda x, word: x * len(word), dump="recompiles")
    function(randn(8), "a")
    assert "Dynamo traced" not in capsys.readouterr().err
    function(randn(8), "bb")
    assert "word == 'a'" in capsys.readouterr().err


def test_later_calls_still_obey_the_stance():
    compiled, x = fuser.jit(lambda x: x.sin() * 2), randn(8)
    for _ in range(3):
        check_function(compiled, x)
    with torch.compiler.set_stance("force_eager"), fuser.profile() as seen:
        torch.testing.assert_close(compiled(x), x.sin() * 2)
    assert not seen.launches
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        compiled(x.double())
    check_function(compiled, x)


def test_a_compiled_caller_inlines_it():
    inner, x = fuser.jit(lambda x: x.sin() * 2), randn(8)
    for _ in range(3):
        check_function(inner, x)
    with fuser.profile() as seen:
        result = fuser.jit(lambda x: inner(x + 1) + 1)(x)
    assert len(seen.launches) == 1
    torch.testing.assert_close(result, (x + 1).sin() * 2 + 1)


def test_an_error_leaves_dynamo_switched_off():
    @fuser.jit
    def fails(x, wrong):
        x = x + 1
        if wrong:
            raise KeyError("mine")
        return x

    x = randn(8)
    for _ in range(3):
        check_function(fails, x, False)
    with pytest.raises(KeyError, match="mine"):
        fails(x, True)
    with fuser.profile() as seen:
        (lambda x: x.sin() * 2)(x)
    assert not seen.launches


def test_results_alias_as_eagers_do_at_every_call():
    @fuser.jit
    def views(x):
        y = x * 2
        return y, y, y[1:], x.t()

    for _ in range(3):
        x = randn(4, 4)
        y, same, rows, transposed = check_function(views, x)
        assert same is y and rows.data_ptr() == y[1].data_ptr() and transposed._base is x


def test_a_frozen_function_detaches_its_results_at_every_call():
    @fuser.jit
    def frozen(x):
        with torch.no_grad():
            return x.sin() * 2

    for _ in range(3):
        assert not check_function(frozen, randn(8, requires_grad=True)).requires_grad
        with torch.no_grad():
            assert not check_function(frozen, randn(8, requires_grad=True)).requires_grad
