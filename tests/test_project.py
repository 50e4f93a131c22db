"""The project as a user meets it: the manual, the wheel, the demo and the benchmark."""

import os
import pathlib
import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from notebooks.refresh import NOTEBOOKS, executed
from tests import device_check
from tests.oracles import in_sweeps

pytestmark = pytest.mark.slow

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
"""The variables that torchrun would set for a single process."""


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def run(*args, cwd=ROOT, env=None):
    done = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if code_of(page)], ids=lambda p: p.name
)
def test_the_manuals_code_runs(page):
    code = code_of(page)
    run("-c", code, env=os.environ | ONE_RANK if "init_process_group" in code else None)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_relative_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_readmes_example_runs_silently_from_a_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "tracesplit", source / "tracesplit")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run("-m", "build", "--wheel", "--outdir", tmp_path, source)
    run("-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    done = run("-c", code_of(PAGES[0]) + "print(tracesplit.__file__)", cwd=site)
    assert "Split(peak" in done.stdout and str(site) in done.stdout and not done.stderr
    assert (site / "tracesplit" / "py.typed").exists()
    assert (site / "tracesplit" / "report" / "page.css").exists()


def test_the_demo_agrees_with_eager():
    last_line = run("-m", "examples.demo", "--steps", 2).stdout.splitlines()[-1]
    assert last_line.startswith("tracesplit") and "identical" in last_line


@pytest.mark.parametrize(
    "path", in_sweeps(NOTEBOOKS, but=NOTEBOOKS[:1]), ids=lambda path: path.name
)
def test_a_notebook_is_stored_with_its_outputs_and_runs(path):
    stored, fresh = (
        [bool(cell.get("outputs")) for cell in notebook.cells]
        for notebook in (nbformat.read(path, 4), executed(path))
    )
    assert any(stored) and stored == fresh


def test_the_benchmark_runs(tmp_path):
    done = run("-m", "benchmarks", "vit", "--small", "--rounds", 1, "--out", tmp_path, "--ratios")
    assert done.stdout.count("identical") == 5 and (tmp_path / "exact" / "frontiers.png").exists()


def test_the_ragged_benchmark_runs():
    done = run("-m", "benchmarks.ragged", "distilgpt2", "--small", "--steps", 8, "--no-peers")
    assert "2 traces, 0 live calls" in done.stdout and "off by 0e+00" in done.stdout


def test_the_check_for_a_device_prints_its_table_with_torch_and_pytest_alone():
    hidden = ("transformers", "diffusers", "peft", "scipy", "matplotlib", "expecttest")
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({hidden}));"
        "from tests.device_check import main; sys.exit(main('standin', 'workloads'))"
    )
    table = run("-c", code).stdout.partition("| workloads on standin")[2]
    assert table.count("| traced, peak") == table.count("identical | ok") == 6


def test_the_check_for_a_device_counts_its_tests():
    rows = list(device_check.rows_of_tests("cpu", ["costs"]))
    assert rows[0][0] == "tests.costs.test_overrides" and rows[0][1].endswith(" passed")
    assert rows[1] == ("pytest", "exit status 0", True)
