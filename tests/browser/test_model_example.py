"""SmolLM2's own q, k and v through its model module in Chromium, as examples/web does it."""

import base64

import numpy as np

import attngen as ag
from examples.web import capture
from tests.support.models import share_used


def test_prefill_and_20_decode_steps_over_30_layers(tmp_path, page, server):
    qkv, wanted = capture.main(tmp_path)
    page.goto(server)
    page.wait_for_function("!document.querySelector('output').value.startsWith('Running')")
    assert "prefill and 20 decode steps" in page.text_content("output")
    content = base64.b64decode(page.evaluate("new Uint8Array(found.buffer).toBase64()"))
    found = np.frombuffer(content, np.float32).reshape(30, -1, 9, 64)
    np.testing.assert_allclose(found.reshape(wanted.shape), wanted, 1e-4, 1e-4)
    spec = ag.from_config(tmp_path, layout="bshd")
    for out, fused in zip(found, qkv, strict=True):
        q, k, v = np.split(fused.reshape(-1, 15, 64), [9, 12], axis=1)
        assert share_used(spec, out, q, k, v, tight=False) <= 1
