"""Rewrites of the fusion itself, as primitives."""

import pytest
import torch

import fuser
from fuser import ScheduleError, lang, pipeline
from fuser.schedule.schedule import Schedule
from tests.lang.test_manual_schedules import close, run


def kinds(s):
    return [stage.value.kind for stage in s.stages if stage.is_reduction]


def statistics():
    x = lang.tensor([4, 24])
    peak = lang.reduce("max", x, 1)
    total = lang.reduce("sum", lang.apply("exp", x - lang.unsqueeze(peak, 1)), 1)
    squares = lang.reduce("welford", x, 1)[1]
    return lang.Schedule([x], [peak, total, squares / 4]), x, peak


def test_rewrites_keep_the_results_and_the_tensors_stages():
    s, x, peak = statistics()
    assert sorted(kinds(s)) == ["max", "sum", "welford"]
    s.online_softmax()
    s.two_pass_variance("j")
    s.cheaper_arithmetic()
    _, inner = s.cut("j", 8)
    assert sorted(kinds(s)) == ["softmax", "sum", "sum"] and s[peak] is s["softmax"]
    s.parallelize(s[x], "i", "thread.x")
    s.unroll(s[x], inner)
    s.transform_like(s[x])
    s.batch(s[peak], inner)
    s.inline()
    assert str(s.copy()) == str(s)
    data = torch.randn(4, 24)
    top = data.amax(1)
    close(run(s, data), [top, (data - top[:, None]).exp().sum(1), data.var(1) * 23 / 4])


def test_a_cut_takes_an_axis_from_what_doesnt_vary_along_it():
    x, bias = lang.tensor([5, 8]), lang.tensor([8])
    s = lang.Schedule([x, bias], [lang.reshape(x + bias, [40])])
    _, inner = s.cut("i", 8)
    assert s[bias].loops == [inner]
    data = torch.randn(5, 8), torch.randn(8)
    close(run(s, *data), (data[0] + data[1]).flatten())


ILLEGAL = {
    "before all other": lambda s: [s.split(s["max"], "j", 2), s.online_softmax()],
    "look the stage up again": lambda s: s.inline(whole=[s["max"], s.online_softmax()][:1]),
    "divisor of 24": lambda s: s.cut("j", 5),
    "no axis q": lambda s: s.two_pass_variance("q"),
    "ASCII": lambda s: s.cut("j", 2, names=("a", "b c")),
    "scanned": lambda _: lang.Schedule([x := lang.tensor([8])], [lang.scan("sum", x, 0)]).cut("i", 2),
}


@pytest.mark.parametrize("message", ILLEGAL)
def test_an_illegal_rewrite_is_refused(message):
    with pytest.raises(ScheduleError, match=message):
        ILLEGAL[message](statistics()[0])


@pytest.mark.parametrize(
    ("fn", "arch", "rewrite"),
    [
        (lambda x: x.softmax(0), "sm_90", "online_softmax"),
        (lambda x: x - x.var(1, keepdim=True), "sm_90", "two_pass_variance"),
        (lambda x: x + x[0], "cpu", "cut"),
        (lambda x: x.t() @ x, "sm_80", "rewrite"),
    ],
)
def test_an_automatic_schedule_replays_from_the_fusion_as_it_was(fn, arch, rewrite, monkeypatch):
    schedules, lower = [], pipeline.lower_variant
    monkeypatch.setattr(pipeline, "lower_variant", lambda s, *rest: schedules.append(s) or lower(s, *rest))
    options = {} if arch == "cpu" else {"matmul": "fused"}
    fuser.explain(fn, torch.empty(904, 40, dtype=torch.half), arch=arch, **options)
    [s] = schedules
    assert getattr(Schedule, rewrite).__wrapped__ in [method for method, _, _ in s.history]
    assert s.copy().fusion.structure == s.fusion.structure and str(s.copy()) == str(s)
