"""attngen in place of PyTorch's attention functions, and as a backend of transformers."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        'attngen.torch needs PyTorch. Install it with `pip install "attngen[torch]"`.', name="torch"
    )

from attngen.torch import calls  # noqa: F401  Exported programs need its operators.
from attngen.torch.flex import flex_attention, flex_spec
from attngen.torch.sdpa import scaled_dot_product_attention

__all__ = ["flex_attention", "flex_spec", "register_transformers", "scaled_dot_product_attention"]


def register_transformers() -> None:
    """Make `attn_implementation="attngen"` available to the models of transformers."""
    if find_spec("transformers") is None:
        raise ModuleNotFoundError(
            "register_transformers needs transformers. Install it with "
            '`pip install "attngen[transformers]"`.',
            name="transformers",
        )
    from attngen.torch import model_attention  # noqa: PLC0415

    model_attention.register()
