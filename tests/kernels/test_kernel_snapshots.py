"""No generated kernel changes unnoticed. If a change is meant, renew the snapshots and read the diff:

RENEW_KERNELS=1 python -m pytest tests/kernels/test_kernel_snapshots.py
"""

import hashlib
import json
import os
import re
from pathlib import Path

import pytest

from moe_compiler.lowering.ir import derivatives, subgradients
from tests.support import kernel_corpus

FOLDER = Path(__file__).parents[1] / "data" / "kernels"
WHOLE = {  # each file that is kept whole, with its group and its key there
    "bf16_decode": ("forward qwen3 sm_90", "2"),
    "bf16_prefill": ("forward qwen3 sm_90", "12288"),
    "bf16_modules_sm_80": ("forward mixtral sm_80", "384"),
    "bf16_interleaved": ("forward gpt_oss sm_90", "192"),
    "tf32_prefill": ("forward qwen3_fp32 sm_90", "12288_tf32"),
    "fp8_prefill": ("forward qwen3_fp8 sm_90", "12288"),
    "int8_batch": ("forward qwen3_int8 sm_90", "768"),
    "int4_decode": ("forward qwen3_int4 sm_90", "2"),
    "int4_batch": ("forward qwen3_int4 sm_90", "768"),
    "mxfp4_fp8_prefill": ("forward qwen3_mxfp4_fp8 sm_90", "12288"),
    "up_backward": ("up_backward qwen3 sm_90", "12288"),
    "down_backward": ("down_backward gpt_oss sm_90", "6144"),
    "sort": ("rows e128 sm_90", "sort_4096_16"),
    "router": ("router softmax", "dependent"),
}


@pytest.fixture
def fixed_subgradients(monkeypatch):
    """A clamp's slope at its bound is the installed torch's, and the snapshots are for any torch."""
    monkeypatch.setattr(subgradients, "slope_at_bound", lambda side, is_tensor: 0.5 if is_tensor else 0.0)
    derivatives.derivative.cache_clear()
    yield
    derivatives.derivative.cache_clear()


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def test_no_kernel_has_changed(fixed_subgradients):
    groups = {name: {key: write() for key, write in files.items()} for name, files in kernel_corpus.groups()}
    hashes = {name: " ".join(f"{key}:{digest(text)}" for key, text in files.items()) for name, files in groups.items()}
    whole = {FOLDER / f"{name}.txt": groups[group][key] for name, (group, key) in WHOLE.items()}
    if os.environ.get("RENEW_KERNELS") == "1":
        for path, text in (whole | {FOLDER / "hashes.json": json.dumps(hashes, indent=0) + "\n"}).items():
            path.write_text(text)

    assert set(FOLDER.glob("*.txt")) == whole.keys()
    for path, text in whole.items():
        assert text == path.read_text(), f"{path.name} has changed. {__doc__}"
    stored = json.loads((FOLDER / "hashes.json").read_text())
    changed = [
        f"{name}: {' '.join(sorted({entry.partition(':')[0] for entry in entries}))}"
        for name in hashes | stored
        if (entries := set(hashes.get(name, "").split()) ^ set(stored.get(name, "").split()))
    ]
    assert not changed, "\n".join([f"{len(changed)} groups of files have changed:", *changed[:30], __doc__])


def test_the_docs_show_the_kernels_as_they_are_generated():
    page = (FOLDER.parents[2] / "docs" / "kernels.md").read_text()
    examples = re.findall(r"\(\.\./tests/data/kernels/(\w+\.txt)\).*?```python\n(.*?)```", page, re.DOTALL)
    assert [name for name, _ in examples] == ["bf16_decode.txt", "bf16_prefill.txt"]
    for name, shown in examples:
        for function in shown.split("\n\n\n"):
            assert f"{function.strip()}\n\n" in f"{(FOLDER / name).read_text()}\n", f"copy it anew from {name}"
