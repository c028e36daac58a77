"""`jitkv generate`, on a model in a folder."""

import io
import re
import shutil

import pytest
import torch
import transformers

from jitkv.cli import main

from .models import small_model, word_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The chat template puts w1 before the prompt and w2 after it."""
    folder = tmp_path_factory.mktemp("model")
    word_tokenizer(chat_template="w1 {{ messages[0].content }} w2").save_pretrained(folder)
    small_model("llama").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("arguments", "tokens"), [(["w7 w8"], [1, 7, 8, 2]), (["-", "--raw"], [9, 10, 11])]
)
def test_it_prints_the_models_text_with_speed_and_memory(
    folder, arguments, tokens, capsys, monkeypatch
):
    monkeypatch.setattr("sys.stdin", io.StringIO("w9 w10 w11"))
    assert main(["generate", folder, *arguments, "--max-new-tokens", "6", "--device", "cpu"]) == 0
    expected = small_model("llama").generate(torch.tensor([tokens]), max_new_tokens=6)[0, -6:]
    text, report = capsys.readouterr()
    assert text.split() == [f"w{token}" for token in expected]
    assert re.search(rf"{len(tokens)} prompt tokens in .*; 6 new at [\d.]+ tokens/s", report)
    assert "cache: 0.01 MiB used of 0.01 MiB" in report


@pytest.mark.parametrize("setting", [{"use_cache": False}, {"cache_implementation": "static"}])
def test_the_models_own_cache_settings_are_overridden(folder, setting, tmp_path, capsys):
    changed = shutil.copytree(folder, tmp_path / "model")
    transformers.GenerationConfig(**setting).save_pretrained(changed)
    texts = []
    for each in (folder, str(changed)):
        assert main(["generate", each, "w5", "--max-new-tokens", "6", "--device", "cpu"]) == 0
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]


def test_a_seed_fixes_the_sample(folder, capsys):
    def sample(seed):
        options = ["--temperature", "2", "--seed", seed, "--max-new-tokens", "6", "--device", "cpu"]
        assert main(["generate", folder, "w5", *options]) == 0
        return capsys.readouterr().out

    assert sample("1") == sample("1") != sample("2")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["", "--raw"], "at least one token"),
        (["w5", "--max-new-tokens", "0"], "at least 1, got 0"),
        (["w5", "--temperature", "nan"], "0 or more"),
        (["w5", "--device", "meta"], "cpu or a GPU"),
        (["w5", "--cache-dtype", "fp8_ds_mla"], "only for latent layers"),
        (["w5", "--cache-dtype", "int8,int3"], "--cache-dtype must be one of"),
    ],
)
def test_bad_arguments_are_named(folder, arguments, message, capsys):
    assert main(["generate", folder, *arguments]) == 1
    assert message in capsys.readouterr().err


def test_an_unsupported_model_is_refused_before_its_weights_are_read(tmp_path, capsys):
    transformers.MambaConfig().save_pretrained(tmp_path)
    assert main(["generate", str(tmp_path), "hello"]) == 1
    assert "cannot keep the state of layer 0 of mamba" in capsys.readouterr().err
