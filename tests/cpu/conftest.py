import pytest

from moe_compiler.lowering.schedule import cpu
from moe_compiler.runtime import cpu_runner
from moe_compiler.runtime.compiled import compiled_experts


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    """Run blocks of any size on C++ kernels, or fail. This is the list of the functions that have been called."""
    calls, call = [], cpu_runner.Library.call
    monkeypatch.setattr(cpu_runner.Library, "call", lambda it, name, *rest: calls.append(name) or call(it, name, *rest))
    monkeypatch.setattr(cpu_runner, "rows_for_torch", lambda *_: float("inf"))
    monkeypatch.setattr(cpu, "MIN_WEIGHTS", 0)
    monkeypatch.setenv("MOE_COMPILER_STRICT", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    compiled_experts.cache_clear()
    yield calls
    compiled_experts.cache_clear()
