"""The JavaScript host's own time, against hand-written WebGPU calls, under node and in Chromium."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright

from attngen.runtime.webgpu import cpu_driver
from benchmarks.compare import Result

HERE = Path(__file__).parent
SMOLLM2 = dict(
    model_type="llama",
    num_hidden_layers=30,
    hidden_size=576,
    num_attention_heads=9,
    num_key_value_heads=3,
)
_EMIT = "emit --host js --layout bshd --rope-rotate q --takes kv_lens --q-len 8"
_UNDER_NODE = """
globalThis.gpu = (await import("webgpu")).create([]);
const { measure } = await import(process.argv[1]);
process.stdout.write(JSON.stringify(await measure(gpu, process.argv[2])), () => process.exit());
"""
_IN_A_PAGE = "async (suite) => (await import('/js_host.js')).measure(navigator.gpu, suite)"
# Cross-origin isolation gives a page a clock of 5 µs, where it would have one of 100.
_ISOLATED = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
}

Times = dict[str, list[float]]


def prepared() -> Iterator[Result]:
    return _results("prepared")


def unprepared() -> Iterator[Result]:
    return _results("unprepared")


def _results(suite: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as name:
        _write_modules(folder := Path(name))
        for runtime, measure in (("node", _under_node), ("Chromium", _in_chromium)):
            for case, seconds in measure(folder, suite).items():
                yield Result(f"{runtime}, {case}", 0, *seconds)


def _write_modules(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(SMOLLM2))
    (folder / "package.json").write_text('{"type": "module"}')
    shutil.copy(HERE / "js_host.js", folder)
    for command in ("model", _EMIT, f"{_EMIT} --kernel append"):
        words = [*command.split(), "--config", folder / "config.json", "-o", folder]
        name = ["--name", "attention"] * (command == _EMIT)
        subprocess.run([sys.executable, "-m", "attngen", *words, *name], check=True)


def _under_node(folder: Path, suite: str) -> Times:
    script = (folder / "js_host.js").as_uri()
    printed = subprocess.check_output(
        ["node", "--expose-gc", "--input-type=module", "--eval", _UNDER_NODE, script, suite],
        cwd=HERE.parent / "tests" / "integration",  # which has npm's `webgpu`
        env=os.environ | cpu_driver.child_environment(),
    )
    return json.loads(printed)


def _in_chromium(folder: Path, suite: str) -> Times:
    def serve(route):
        route.fulfill(path=folder / route.request.url.rpartition("/")[2], headers=_ISOLATED)

    (folder / "blank.html").write_text("<!doctype html>")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which(os.environ.get("ATTNGEN_TEST_BROWSER") or "chromium"),
            args=["--enable-unsafe-webgpu"],
        )
        page = browser.new_page()
        page.route("**/*", serve)
        page.goto("http://localhost/blank.html")
        return page.evaluate(_IN_A_PAGE, suite)
