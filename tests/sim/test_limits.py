"""Absurd input is refused before anything runs, by a message that names the limit."""

import itertools

import pytest
import torch

from fuser import sim

LARGEST_GRID = (2**31 - 1, 65535, 65535)


def launch(body="", before="", parameters="", grid=(1,), block=(32,), args=(), **keywords):
    head = f".version 8.0\n.target sm_90\n.address_size 64\n{before}\n.visible .entry k({parameters})"
    ptx = f"{head}\n{{\n.reg .b32 %r; .reg .b64 %a; .reg .pred %p;\n{body}\nret;\n}}"
    return sim.launch(ptx, "k", grid, block, args, **keywords)


def calls(levels, each):
    functions = (f".func f{i + 1}(){{{f'call.uni f{i}, ();' * each} ret;}}\n" for i in range(levels))
    return launch(f"call.uni f{levels}, ();", ".func f0(){ret;}\n" + "".join(functions))


def variable(space, declaration="a[99999999999]"):
    return launch(f"ld.{space}.u32 %r, [a];", f".{space} .align 4 .b8 {declaration};")


def loops(depth):
    heads = "".join(f"L{k}: add.u32 %r, %r, 1;\n" for k in range(depth))
    return launch(
        "setp.eq.u32 %p, 0, 1;" + heads + "".join(f"@%p bra L{k};\n" for k in reversed(range(depth)))
    )


REFUSED = {
    "simulated threads": lambda: launch(grid=LARGEST_GRID),
    "indices": lambda: launch(grid=LARGEST_GRID, blocks=itertools.count()),
    "linear indices": lambda: launch(blocks=[2**70]),
    "one to three sizes": lambda: launch(grid=range(1, 10**15)),
    "local memory for a thread": lambda: launch(".local .b8 a[9999999999]; st.local.u32 [a], 1;"),
    "a cluster is over": lambda: launch(
        ".local .b8 a[500000]; st.local.u32 [a], 1;", grid=(16,), block=(1024,), cluster=(16,)
    ),
    "shared memory": lambda: variable("shared"),
    r"\.const variables": lambda: variable("const"),
    r"\.global variables": lambda: variable("global"),
    "more initial values": lambda: variable("global", "a[4] = {1, 2, 3, 4, 5}"),
    "malformed": lambda: variable("global", "a" + "[9]" * 100_000),
    "unsupported declaration": lambda: launch(f".reg .b32 %q<{'9' * 5000}>;"),
    "alignment": lambda: launch("ld.global.u32 %r, [a];", f".global .align {2**40} .b8 a[4];"),
    "bytes of parameters": lambda: launch(parameters=".param .b8 a[99999999999]"),
    "calls inlined": lambda: calls(40, each=2),
    "levels of calls": lambda: calls(2000, each=1),
    "recursive": lambda: launch("call.uni f, ();", ".func f(){call.uni f, (); ret;}"),
    "levels of braces": lambda: launch("{" * 5000 + "}" * 5000),
    "loops around": lambda: loops(300),
    "statements": lambda: launch("mov.u32 %r, 1;" * 300_000),
    "characters$": lambda: launch(" " * (17 << 20)),
    "characters in an instruction": lambda: launch("mov.u32 " + "[," * 100_000 + ";"),
    "operators": lambda: launch(f"not.pred %p, {'!' * 5000}%p;"),
    "inside a comment": lambda: launch("/* " * 100_000),
    "can't parse": lambda: sim.signature(".entry " + "k" * 1_000_000, "k"),
    "fits in shared memory": lambda: sim.TensorMap(16, 2, (256,) * 5, (512,) * 4, (256,) * 5),
}


@pytest.mark.parametrize("message", REFUSED)
def test_absurd_input_is_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_what_is_only_large_runs():
    assert launch(grid=LARGEST_GRID, blocks=[0, 2**62]).instructions == 2 * 32
    assert calls(100 - 1, each=1).instructions and loops(50).instructions
    assert launch(".reg .b32 %q<2000000000>; mov.u32 %q1999999999, 1;").instructions == 2 * 32
    assert (
        variable("const", "a[65536]").instructions and variable("global", "a[500000000] = {1}").instructions
    )
    assert launch(before=".global .b8 unused[99999999999];").instructions
    stretched = torch.zeros(1).expand(2**60)
    launch(unwritten=[stretched])
    assert stretched[-1].isnan()


def test_a_tensor_with_no_memory_is_refused():
    freed, shrunk = torch.ones(64)[8:], torch.ones(64)
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(16)
    for tensor in (torch._efficientzerotensor(64), freed, shrunk):
        with pytest.raises(ValueError, match="argument 0 has elements, and no memory"):
            launch("ld.param.u64 %a, [x]; ld.global.u32 %r, [%a];", parameters=".param .u64 x", args=[tensor])
