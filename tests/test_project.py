"""The project as a user meets it: the manual's code, the wheel, the demo and the benchmark."""

import pathlib
import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from notebooks.refresh import NOTEBOOKS, executed
from tests.oracles import in_sweeps

pytestmark = pytest.mark.slow

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run(*args, cwd=ROOT):
    done = subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if code_of(page)], ids=lambda p: p.name
)
def test_the_manuals_code_runs(page):
    run("-c", code_of(page))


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
    "path", in_sweeps(NOTEBOOKS, but=NOTEBOOKS[::3]), ids=lambda path: path.name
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
        "from tests.device_check import main; sys.exit(main('standin', '-k', 'readmes_example'))"
    )
    table = run("-c", code).stdout.partition("| standin, torch")[2]
    assert "| tests/accelerator | 1 passed | ok |" in table
    assert table.count("tracesplit, ") == 6 and table.count("identical | ok") == 9
