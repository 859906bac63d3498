"""The docs' links lead somewhere, and their example of a scheduler works as printed."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch

import fuser
from fuser.schedule.schedulers import INNER_REDUCTION, Scheduler
from fuser.targets.cuda.schedulers import SCHEDULERS
from tests.support import check

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors(path)), (target, anchor)


def test_the_example_scheduler_takes_its_own_kernels_and_changes_no_others(monkeypatch):
    def launches_of_long_rows():
        report = fuser.explain(lambda x: x.softmax(1), torch.empty(2, 1 << 22, device="meta"))
        return [kernel.name for kernel in report.kernels]

    before = launches_of_long_rows()
    monkeypatch.setitem(sys.modules, "example", example := ModuleType("example"))
    exec(
        re.search(r"## A scheduler.*?```python(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)[1],
        vars(example),
    )
    monkeypatch.setattr(
        SCHEDULERS, "schedulers", [Scheduler(INNER_REDUCTION, example.choose), *SCHEDULERS.schedulers]
    )
    seen = check(lambda x: (x.sum(1), x.argmax(1)), torch.randn(300, 3), dynamic=True, launches=1)
    assert seen.launches[0].name.startswith("row_per_thread") and launches_of_long_rows() == before
