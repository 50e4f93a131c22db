"""`tracesplit estimate` reads a config, and answers with a table or with one line of error."""

import json
import subprocess
import sys
from unittest import mock

import pytest

from tracesplit.__main__ import main

pytestmark = pytest.mark.only_on("cpu")
SIZES = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 32000}


@pytest.fixture
def folder(tmp_path):
    pytest.importorskip("peft")

    def with_config(**config):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **SIZES} | config))
        return str(tmp_path)

    return with_config


@pytest.fixture
def rows(capsys):
    def run(*arguments):
        assert main(["estimate", *arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)["rows"]

    return run


@pytest.mark.slow
def test_the_table_is_all_that_it_prints_even_if_nothing_fits(folder):
    command = [sys.executable, "-m", "tracesplit", "estimate", folder(), "--memory", "1GiB"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    names = [line.split()[0] for line in done.stdout.splitlines()[1:5]]
    assert names == ["eager", "exact", "chunked", "offloaded"]
    assert "Longest context" in done.stdout and "Nothing fits" in done.stdout and not done.stderr


def test_the_longest_context_fits_and_eagers_is_the_last_that_does(folder, rows):
    arguments = folder(), "--lora", "8", "--memory", "4GiB", "--tokens"
    longest = [row["longest_context"] for row in rows(*arguments, "2048")]
    assert 2048 < longest[0] < longest[1] < longest[2] <= longest[3]
    for index in (0, 2):
        assert rows(*arguments, str(longest[index]))[index]["fits"]
    assert not rows(*arguments, str(longest[0] + 256))[0]["fits"]


def test_four_bits_take_as_much_as_in_bitsandbytes(folder, rows):
    plain, small = (rows(folder(), "--lora=8", *more)[0] for more in ([], ["--bits=4"]))
    count = 2 * (4 * 1024 * 1024 + 3 * 1024 * 11008)
    assert plain["weight_bytes"] - small["weight_bytes"] == count * (2 - 1 / 2 - 4 / 64)


@pytest.mark.parametrize(("name", "ratio"), [("adamw", 2), ("adafactor", 0), ("adamw8bit", 0.5)])
def test_each_optimizer_has_its_state(folder, rows, name, ratio):
    eager = rows(folder(), "--optimizer", name, "--dtype=float32", "--tokens=64")[0]
    assert eager["state_bytes"] / eager["weight_bytes"] == pytest.approx(ratio, abs=0.02)


@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5", "mixtral", "qwen3"])
def test_other_kinds_of_model_are_answered(folder, rows, kind):
    more = {"decoder_start_token_id": 0, "num_decoder_layers": 1} if kind == "t5" else {}
    more |= {"num_key_value_heads": 2} if kind in ("mixtral", "qwen3") else {}
    arguments = folder(model_type=kind, **more), "--tokens=128", "--lora=4", "--bits=4"
    eager, exact, *_ = rows(*arguments)
    with mock.patch("tracesplit.__main__.Context", return_value=None):  # The length is no symbol.
        assert rows(*arguments)[0]["total_bytes"] == pytest.approx(eager["total_bytes"], rel=0.01)
    assert 128 <= eager["longest_context"] <= exact["longest_context"]
    # A table of positions ends the context, however much memory is left.
    assert exact["longest_context"] <= {"gpt2": 1024, "bert": 512}.get(kind, 2**24)


def test_layer_drop_leaves_out_no_layer(folder, rows):
    whole, dropping = (
        rows(folder(model_type="opt", layerdrop=share), "--tokens=64")[0] for share in (0.0, 0.99)
    )
    assert dropping == whole


def test_a_model_that_needs_the_exact_length_has_no_longest_context(folder, rows):
    eager = rows(folder(model_type="mamba", num_hidden_layers=1), "--tokens=4")[0]
    assert eager["fits"] and eager["longest_context"] is None


def test_chunking_lengthens_the_context_even_if_the_optimizer_sets_the_peak(folder, rows):
    _, exact, chunked, _ = rows(folder(vocab_size=150_000), "--memory=8GiB", "--tokens=256")
    assert chunked["longest_context"] > 3 * exact["longest_context"] > 0


def test_it_says_where_a_sliding_window_ends_the_answer(folder, capsys):
    assert main(["estimate", folder(model_type="mistral", sliding_window=4096), "--lora=4"]) == 0
    assert "Beyond 3,840 tokens" in capsys.readouterr().out


def test_code_in_the_folder_does_not_run(folder, tmp_path, capsys):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert main(["estimate", folder(model_type="own", auto_map={"AutoConfig": "own.Config"})]) == 1
    assert not (tmp_path / "ran").exists() and len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("config", "arguments", "text"),
    [
        ({}, ["--memory=lots"], "is not a size"),
        ({}, ["--memory=24"], "Add a unit"),
        ({"model_type": "gptj"}, ["--tokens=4096"], "2,048 positions"),
        ({"model_type": "roberta", "max_position_embeddings": 514}, ["--tokens=513"], "512 pos"),
        ({}, ["--bits=4"], "needs --lora"),
        ({"model_type": "unheard_of"}, [], "unheard_of"),
        ({"model_type": "resnet"}, [], "does not train on text"),
        ({"model_type": "gpt2"}, ["--tokens=2000"], "1,024 positions"),
    ],
)
def test_a_failure_is_one_line(folder, capsys, config, arguments, text):
    assert main(["estimate", folder(**config), *arguments]) == 1
    out, (line,) = (captured := capsys.readouterr()).out, captured.err.splitlines()
    assert text in line and not out


def test_a_bad_count_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["estimate", "model", "--tokens=0"])
    (line,) = capsys.readouterr().err.splitlines()
    assert "'0' is not a positive" in line


def test_a_missing_library_names_the_extra(capsys):
    with mock.patch.dict(sys.modules, peft=None):
        assert main(["estimate", "model"]) == 1
    assert "[estimate]" in capsys.readouterr().err
