import os
import re
from dataclasses import fields
from pathlib import Path

import pytest

from fuser.errors import OptionError
from fuser.gpu import Gpu
from fuser.options import MODES, PREFIXES, STAGES, VARIABLES, Options, resolve_options


@pytest.fixture(autouse=True)
def bare_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(PREFIXES):
            monkeypatch.delenv(name)


def test_defaults(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    options = resolve_options(None)
    assert options == Options() and hash(options) == hash(Options())
    assert (options.target, options.gpu.arch, options.fallback, options.fma) == ("auto", "sm_90", True, True)
    assert options.cache_dir == Path("/somewhere/fuser")


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(
    ("variable", "text", "option", "value"),
    [
        ("TARGET", " SIM ", "target", "sim"),
        ("TARGET", "", "target", "auto"),
        ("ARCH", "sm_120", "arch", "sm_120"),
        ("MATMUL", "library", "matmul", "library"),
        ("DISABLE_FALLBACK", "1", "fallback", False),
        ("DISABLE_FALLBACK", "false", "fallback", True),
        ("DISABLE_FMA", "ON", "fma", False),
        ("DISABLE_FMA", "0", "fma", True),
        ("JIT_OPT_LEVEL", "0", "opt_level", 0),
        ("STATIC_SHARED", "True", "static_shared", True),
        ("MODE", "reduce-overhead", "mode", "reduce-overhead"),
        ("DUMP", "cuda, PTX ,", "dump", {"cuda", "ptx"}),
        ("DUMP", "all", "dump", set(STAGES)),
        ("CACHE_DIR", "~/kernels", "cache_dir", Path.home() / "kernels"),
        ("CACHE_MIB", "0", "cache_mib", 0),
        ("SOURCE_DIR", "edited", "source_dir", Path.cwd() / "edited"),
    ],
)
def test_variables(monkeypatch, prefix, variable, text, option, value):
    monkeypatch.setenv(prefix + variable, text)
    assert getattr(resolve_options({}), option) == value


def test_an_option_beats_the_short_spelling_which_beats_the_long(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_FUSER_JIT_OPT_LEVEL", "1")
    monkeypatch.setenv("FUSER_JIT_OPT_LEVEL", "2")
    monkeypatch.setenv("FUSER_DISABLE_FMA", "1")
    monkeypatch.setenv("FUSER_DUMP", "cuda")
    assert resolve_options({"opt_level": None}).opt_level == 2
    options = resolve_options({"opt_level": 0, "fma": True, "dump": []})
    assert (options.opt_level, options.fma, options.dump) == (0, True, set())


@pytest.mark.parametrize("mode", MODES)
def test_a_mode_comes_from_torch_or_as_an_option(mode):
    assert resolve_options(None, mode).mode == resolve_options({"mode": mode}).mode == mode


def test_settled_options_resolve_to_themselves():
    small = Gpu(90, 2, 1024)
    options = resolve_options({"arch": small, "dump": ["fx"], "fallback": "off", "cache_mib": 5})
    assert options.gpu is small and resolve_options(vars(options)) == options


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"targte": "sim"}, "no option 'targte'. It has: target, arch, matmul"),
        ({"target": "gpu"}, "option target can't be 'gpu': it takes one of auto, sim"),
        ({"arch": 90}, "sm_75, .*sm_120"),
        ({"opt_level": 4}, "0, 1, 2, 3"),
        ({"opt_level": True}, "0, 1, 2, 3"),
        ({"fallback": "maybe"}, "true, on"),
        ({"mode": "fast"}, "reduce-overhead"),
        ({"dump": "cuda,asm"}, "any of fx, "),
        ({"cache_mib": -1}, "whole number"),
        ({"cache_dir": 3}, "path of a folder"),
    ],
)
def test_a_bad_option_lists_the_valid_ones(given, message):
    with pytest.raises(OptionError, match=message):
        resolve_options(given)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("FUSER_DISABLE_FALBACK", "no environment variable 'FUSER_DISABLE_FALBACK'.* FUSER_DISABLE_FALLBACK"),
        ("PYTORCH_CUDA_FUSER_DEBUG", "It has: PYTORCH_CUDA_FUSER_TARGET"),
        ("PYTORCH_CUDA_FUSER_MATMUL", "PYTORCH_CUDA_FUSER_MATMUL can't be '1': it takes one of auto"),
    ],
)
def test_a_bad_variable_lists_the_valid_ones(monkeypatch, name, message):
    monkeypatch.setenv(name, "1")
    with pytest.raises(OptionError, match=message):
        resolve_options({})


def test_the_docs_name_everything():
    options, debugging = (
        set(re.findall(r"`([\w-]+)", (Path(__file__).parent.parent / "docs" / page).read_text()))
        for page in ("options.md", "debugging.md")
    )
    names = {field.name for field in fields(Options)} | {f"FUSER_{name}" for name in VARIABLES}
    assert names | {*MODES} <= options and {*STAGES} <= debugging
