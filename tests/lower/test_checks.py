"""Neither target lets a broken kernel through."""

import sys
from dataclasses import dataclass

import pytest
import torch

from fuser import lang
from fuser.ir.launch import Source
from fuser.ir.mask import below
from fuser.lower import kernel_ir as ir
from fuser.options import resolve_options
from fuser.targets import target_for
from fuser.targets.cuda.nvrtc import CudaSource

both_targets = pytest.mark.parametrize("name", ["sim", "auto"])


def lowered(name, extra_pass, monkeypatch):
    x = lang.tensor([32])
    s = lang.Schedule([x], [lang.reduce("sum", x)])
    s.parallelize(s["sum"], 0, "thread.x")
    s.transform_like(s["sum"])
    target = target_for(torch.device("cpu"), resolve_options({"target": name}))
    module = sys.modules[type(target).__module__]
    monkeypatch.setattr(module, "PASSES", (*module.PASSES, extra_pass))
    return target, target.lower(s, "total", torch.int32)[0]


@both_targets
def test_a_printer_refuses_a_statement_that_it_doesnt_know(name, monkeypatch):
    @dataclass(frozen=True, eq=False)
    class Unheard(ir.Statement):
        pass

    def add_it(b):
        b.kernel.body += (b.make(Unheard),)

    target, kernel = lowered(name, add_it, monkeypatch)
    with pytest.raises(AssertionError, match=r"can't print .*Unheard"):
        target.print(kernel)


@both_targets
def test_the_verifier_refuses_a_shuffle_by_some_of_the_threads(name, monkeypatch):
    def diverge(b):
        b.kernel.body = b.branches(below(b.kernel.dimensions["thread.x"].expr, 3), b.kernel.body, ())

    with pytest.raises(AssertionError, match="only some threads"):
        lowered(name, diverge, monkeypatch)


def test_a_generated_source_says_what_its_text_would(monkeypatch):
    target, kernel = lowered("sim", lambda b: None, monkeypatch)
    source = target.print(kernel)
    assert not source.may_contract and not source.uses_wgmma
    assert CudaSource.of(Source(source.name, source.text)) == source
    own = CudaSource.of(Source("k", 'asm("wgmma.fence.sync.aligned;");'))
    assert own.may_contract and own.uses_wgmma
