"""Runs one PTX instruction on many operands, given and returned as bits."""

import re

import numpy as np
import torch

from fuser import sim

_OPERAND = re.compile(r"%([a-z])(pred|16|32|64)")


def kernel(body, parameters=""):
    return (
        f".version 8.8\n.target sm_100a\n.address_size 64\n.visible .entry k({parameters})\n{{\n{body}\n}}\n"
    )


def wrap(text):
    """In `text`, %a32, %bpred and so on are the sources, in that order, and %x64, %y16... the results."""
    operands = sorted(set(_OPERAND.findall(text)))
    declarations, loads, stores = [], [], []
    for column, (letter, bits) in enumerate(operands):
        name, address = f"%{letter}{bits}", f"[%row+{8 * column}]"
        declarations.append(f".reg .{'pred' if bits == 'pred' else 'b' + bits} {name};")
        if letter < "x" and bits == "pred":
            loads.append(f"ld.global.b32 %word, {address}; setp.ne.b32 {name}, %word, 0;")
        elif letter < "x":
            loads.append(f"ld.global.b{bits} {name}, {address};")
        elif bits == "pred":
            stores.append(f"selp.b32 %word, 1, 0, {name}; st.global.b32 {address}, %word;")
        else:
            stores.append(f"st.global.b{bits} {address}, {name};")
    start = f""".reg .b32 %word; .reg .b64 %row; ld.param.u64 %row, [table];
    mov.u32 %word, %ctaid.x; mad.wide.u32 %row, %word, {8 * len(operands)}, %row;"""
    body = "\n".join([*declarations, start, *loads, text + ";", *stores, "ret;"])
    return kernel(body, ".param .u64 table"), len(loads), len(stores)


def evaluate(text, cases):
    """One result for each case, or a tuple where there are several."""
    ptx, sources, results = wrap(text)
    table = np.zeros((len(cases), sources + results), np.uint64)
    table[:, :sources] = np.array([[value % 2**64 for value in case] for case in cases], np.uint64)
    sim.launch(ptx, "k", (len(cases),), (1,), [torch.from_numpy(table.view(np.int64))])
    return [row[0] if results == 1 else tuple(row) for row in table[:, sources:].tolist()]
