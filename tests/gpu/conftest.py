import pytest

from moe_compiler.runtime import cache


@pytest.fixture(autouse=True, scope="package")
def each_kernel_compiles_once():
    """Many generated files have the same sort or combine."""
    from tests.support.offline import forget_lines

    def load(*arguments, load=cache.load):
        forget_lines(vars(module := load(*arguments)))
        return module

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "load", load)
        yield
