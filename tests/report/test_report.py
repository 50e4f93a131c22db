"""The report adds up to what the allocator saw, and shows users' text as text."""

import io
import json
import shutil
import time

import pytest
import torch
import transformers as hf
from playwright.sync_api import sync_playwright
from torch import nn

import tracesplit
from benchmarks import workloads
from benchmarks.memory import allocations
from examples.inner_gradients import Burgers
from tests.oracles import mlp, rand
from tracesplit import progress

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.mark.parametrize(
    "options", [{}, {"budget": "50%"}, {"budget": "min", "exact": False}], ids=str
)
@pytest.mark.parametrize("name", ["llama", pytest.param("resnet50", marks=pytest.mark.sweep)])
def test_the_totals_are_the_measured_memory(name, options):
    workload = workloads.build(name, small=True)
    fast = tracesplit.compile(workload.loss, **options)
    fast(**workload.batch)
    facts = json.loads(json.dumps(tracesplit.last_split(fast).report().to_dict()))

    def peak(run):
        workload.model.zero_grad()
        return max(allocations(lambda: run(**workload.batch).backward())[0])

    held = allocations(lambda: fast(**workload.batch))[0][-1]
    assert sum(value["nbytes"] for value in facts["saved_values"]) == facts["saved_bytes"]
    assert facts["saved_bytes"] == pytest.approx(held, rel=0.01)
    assert sum(facts["at_peak"]["bytes_by_kind"].values()) == facts["peak_bytes"]
    assert max(facts["memory"]["plan"]["bytes"]) == facts["peak_bytes"]
    assert facts["peak_bytes"] == pytest.approx(peak(fast), rel=0.03)
    assert facts["eager_peak_bytes"] == pytest.approx(peak(workload.loss), rel=0.05)


def test_32_layers_fold_into_60_lines():
    config = hf.LlamaConfig(num_hidden_layers=32, use_cache=False)
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config)
    ids = torch.zeros(4, 2048, dtype=torch.long)
    split = tracesplit.split(model, (ids,), {"labels": ids}, device="cpu", budget="50%")
    text = str(split.report())
    assert len(text.splitlines()) <= 60
    assert "32 x float32" in text and "model.layers.*." in text and "modeling_llama.py:" in text


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x.t(), torch.sum, torch.Tensor.detach])
def test_a_step_with_next_to_nothing_in_it_has_a_report(function):
    report = tracesplit.split(function, (rand(2, 3),)).report()
    facts = report.to_dict()
    assert sum(facts["at_peak"]["bytes_by_kind"].values()) == facts["peak_bytes"]
    assert "Nothing" in str(report) and report.html().count("<svg") == 2


@pytest.fixture
def page():
    """A page in Chromium. It must raise no error or dialog, and ask for nothing."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        page = playwright.chromium.launch(executable_path=chromium, args=quiet).new_page()
        problems = []
        for event in ("console", "pageerror", "request"):
            page.on(event, lambda thing: problems.append(thing))
        page.on("dialog", lambda dialog: (problems.append(dialog), dialog.dismiss()))
        yield page
        assert problems == []


def hostile_report():
    model = nn.Sequential(mlp(2, 64), nn.Linear(64, 256), nn.Tanh())
    model.add_module(HOSTILE, nn.Sequential(nn.Linear(256, 8), nn.Tanh()))
    return tracesplit.split(model, (rand(128, 64),), save=["*"]).report()


@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_table_sorts_and_names_stay_text(page, in_notebook):
    report = hostile_report()
    page.set_content(report._repr_html_() if in_notebook else report.html())
    view = page.frame_locator("iframe") if in_notebook else page

    def sorted_by(heading, column):
        view.locator("#saved th", has_text=heading).click()
        return view.locator(f"#saved td:nth-child({column})").all()

    sizes = [int(cell.get_attribute("data-value")) for cell in sorted_by("Size", 2)]
    assert sizes == sorted(sizes) != sorted(sizes, reverse=True)
    modules = [cell.inner_text().splitlines()[0].strip() for cell in sorted_by("Module", 1)]
    assert modules[0] == f"{HOSTILE}.1" and modules[1:] == sorted(modules[1:])
    assert view.locator("img").count() == 0


def test_the_page_follows_the_colour_scheme(page):
    page.set_content(hostile_report().html())
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        paper, ink = (
            int(page.evaluate(f"getComputedStyle(document.body).{part}")[4:].split(",")[0])
            for part in ("backgroundColor", "color")
        )
        assert (paper - ink if scheme == "light" else ink - paper) > 150


@pytest.mark.parametrize(
    ("is_terminal", "seconds", "is_shown"),
    [(True, 2.3, True), (True, 0, False), (False, 2.3, False)],
)
def test_progress_shows_only_for_slow_planning_in_a_terminal(
    monkeypatch, is_terminal, seconds, is_shown
):
    def function(x):
        time.sleep(seconds)
        return x.sin()

    tracesplit.split(torch.sin, (rand(3),))  # The first trace of a process imports much of torch.
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    tracesplit.split(function, (rand(3),))
    written = stream.getvalue()
    assert ("tracing" in written and "planned in" in written) if is_shown else not written


def test_progress_says_which_trace_it_is_and_why_and_how_far_it_has_come(monkeypatch):
    def function(x):
        y = x.sin().cos()
        time.sleep(0.3)
        return y

    fast, stream = tracesplit.compile(function), io.StringIO()
    fast(rand(3))
    stream.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(progress, "_QUIET_FOR", 0)
    monkeypatch.setattr(progress, "_TICK", 0.05)
    monkeypatch.setenv("COLUMNS", "200")
    fast(rand(4))
    assert "trace 2 of function: tracing, 2 ops of forward, 0 s (x has another" in stream.getvalue()


def test_it_names_the_options_that_lower_the_floor_and_they_do():
    head = torch.nn.Linear(16, 2048)

    def function(x, labels, model=head):
        logits = model(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}

    args = torch.randn(512, 16), torch.randint(2048, (512,))
    report = tracesplit.split(function, args, budget="min").report()
    last = report.to_dict()["lower_floors"][-1]
    assert last["options"] == {"exact": False, "outputs": ["loss"]}
    real = tracesplit.split(function, args, budget="min", **last["options"]).peak_bytes
    assert 0.5 * real < last["peak_bytes"] < 2 * real
    for form in (str(report), report.html()):
        assert "With exact=False and outputs=" in form and "below the smallest peak" in form
    assert "__defaults__" not in str(report) and " in Linear" in str(report)
    assert " 4 B  float32[] from" not in str(report)


def test_it_names_no_floor_whose_plan_is_too_slow_to_be_taken():
    model, args = Burgers(depth=3), (torch.randn(2048, 2, requires_grad=True),)
    (floor,) = tracesplit.split(model, args).report().to_dict()["lower_floors"]
    real = tracesplit.split(model, args, budget="min", exact=False).peak_bytes
    assert real <= 1.1 * floor["peak_bytes"]


def test_it_prices_the_next_tenth_of_memory():
    layers = (torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0) for _ in range(8))
    model, x = torch.nn.Sequential(*layers), torch.randn(64, 8, 32)
    report = tracesplit.split(model, (x,), budget="35%").report()
    now = report.to_dict()
    less = tracesplit.split(model, (x,), budget=int(0.9 * now["peak_bytes"])).report().to_dict()
    assert f"would cost {less['relative_time'] / now['relative_time'] - 1:.0%}" in str(report)
