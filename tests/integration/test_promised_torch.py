"""The names and signatures of the modules that need torch, promised as those of attngen are."""

import attngen.flash_attn
import attngen.torch
from tests.api.test_promises import PROMISED, module_surface


def surface():
    return sorted([*module_surface(attngen.flash_attn), *module_surface(attngen.torch)])


def test_public_surface():
    promised = (PROMISED / "torch_surface.txt").read_text().splitlines()
    assert surface() == promised


if __name__ == "__main__":
    print(*surface(), sep="\n")
