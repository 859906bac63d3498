import runpy
from html.parser import HTMLParser

import torch

import fuser

HOSTILE = """
import torch
def model(x, weight):
    y = (x @ weight).relu()  # </span><script>alert("x")</script> &amp; " onload="alert(1)
    return y.cumsum(1) / y.sum()
model.__name__ = "</title><img src=x>"
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def hostile_report(folder):
    (path := folder / '<b>"model.py').write_text(HOSTILE)
    return fuser.explain(runpy.run_path(str(path))["model"], torch.empty(8, 64), torch.empty(64, 64))


def test_the_page_shows_lines_cuts_traffic_and_sources(tmp_path):
    report = hostile_report(tmp_path)
    report.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    cuts = [reason for step in report.steps for reason in step.reasons]
    assert cuts and all(reason in page.text for reason in cuts)
    assert all(kernel.source in page.text for kernel in report.kernels)
    assert "model.py:5return y.cumsum(1) / y.sum()" in page.text and "mm (library)" in page.text
    assert page.text.count("saves") == sum(step.role == "fused" for step in report.steps)
    edges = [attributes["class"] for tag, attributes in page.elements if tag == "path"]
    assert len(edges) == sum(len(op.operands) for step in report.steps for op in step.ops)
    assert set(edges) == {"inside", "between"}
    assert report._repr_html_() in report.html()


def test_the_users_text_stays_text_and_nothing_is_fetched(tmp_path):
    page = Page(hostile_report(tmp_path).html())
    for text in HOSTILE.splitlines()[3].strip(), '<b>"model.py:4', "</title><img src=x>":
        assert text in page.text
    assert not {tag for tag, _ in page.elements} & {"script", "img", "link", "iframe"}
    assert not {name for _, attributes in page.elements for name in attributes} & {"src", "onload"}
    anchors = {"#" + attributes["id"] for _, attributes in page.elements if "id" in attributes}
    assert {attributes["href"] for _, attributes in page.elements if "href" in attributes} == anchors


def test_a_function_with_no_kernels_has_a_page():
    assert "0 generated launches" in Page(fuser.explain(lambda x: x.t(), torch.empty(2, 3)).html()).text
