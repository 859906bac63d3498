import re
import runpy
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
import torch

from fuser.options import STAGES
from tests.support import check

LINE = r"""return (x + 1).softmax(-1)  # "]; evil [label="\N &lt; \""""


def sections(text):
    _, *parts = re.split(r"^// ==== (\w+): .* ====\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2]))


def test_each_stage_prints_its_own_kind_of_text(capsys):
    check(lambda x: x.softmax(-1), torch.randn(4, 64), target="sim", dump="all")
    printed = sections(capsys.readouterr().err)
    marks = {"fx": "torch.ops.aten", "fusion_ir": "col < 64", "graphviz": "digraph", "segments": "softmax"}
    marks |= {"schedule": "thread.x", "kernel_ir": "unroll:", "cuda": "__global__", "ptx": ".entry"}
    marks |= {"sass": "LDG.E.128", "launch": "torch.float32[4, 64]"}
    assert set(printed) == set(marks) == set(STAGES) - {"recompiles", "llvm", "assembly"}
    assert not [stage for stage, mark in marks.items() if mark not in printed[stage]]


@pytest.fixture
def graph(tmp_path, capsys):
    (path := tmp_path / "model.py").write_text(f"def model(x):\n    {LINE}\n")
    check(runpy.run_path(str(path))["model"], torch.randn(4, 64), dump="graphviz,fusion_ir")
    return sections(capsys.readouterr().err)


def test_the_graph_has_a_node_for_each_value_and_no_other(graph):
    bare = re.sub(r'"(\\.|[^"\\])*"', "", graph["graphviz"])
    assert "evil" in graph["graphviz"] and "evil" not in bare
    assert re.findall(r"^  (v\d+) \[", bare, re.MULTILINE) == re.findall(
        r"^v\d+", graph["fusion_ir"], re.MULTILINE
    )


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz isn't installed")
def test_graphviz_draws_the_users_line_as_it_was_written(graph):
    svg = subprocess.run(
        ["dot", "-Tsvg"], input=graph["graphviz"], capture_output=True, text=True, check=True
    )
    assert LINE in "".join(ElementTree.fromstring(svg.stdout).itertext()).replace("\xa0", " ")
