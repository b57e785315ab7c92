"""The names and signatures of attngen.torch, which are promised as those of attngen are."""

import attngen.torch
from tests.api.test_promises import PROMISED, module_surface


def test_public_surface():
    promised = (PROMISED / "torch_surface.txt").read_text().splitlines()
    assert sorted(module_surface(attngen.torch)) == promised


if __name__ == "__main__":
    print(*sorted(module_surface(attngen.torch)), sep="\n")
