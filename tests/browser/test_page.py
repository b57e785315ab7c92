"""The emitted page and module in headless Chromium."""

import json
import re

import attngen as ag
from tests.support import hosts

# The software adapter is slow, so heads are small, and most tests pin one kernel.
SMALL = "--host js --q-len 64 --heads 2"
NAME = "<img src=x onerror=alert(1)> <!-- <script> ${x} `é漢`"


def verdict(page):
    page.wait_for_selector("body:not([data-state=running])")
    return page.get_attribute("body", "data-state")


def downloaded(page, path):
    with page.expect_download() as download:
        page.click("#download")
    download.value.save_as(path)
    return json.loads(path.read_text())


def test_from_a_file_with_tables_and_hostile_names(page, tmp_path):
    spec = ag.Spec(
        head_dim=8,
        dtype="float16",
        causal=True,
        mask_mod=ag.variants.documents(),
        inputs={"document_ids": ag.Input("int32", 1)},
        takes=("kv_lens", "lse"),
    )
    hosts.emit(tmp_path, spec, SMALL, "--name", NAME)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address := (tmp_path / f"{NAME}.html").as_uri())
    assert verdict(page) == "passed"
    assert page.text_content("h1") == NAME
    assert (page.locator("img").count(), len(requests)) == (0, 1), (address, requests)
    assert page.locator("#tables h2").all_text_contents() == ["Prefill", "Decode"]
    rows = page.locator("tbody tr:has(.tag:text('in use'))")
    assert rows.count() == 2
    rows.first.click()
    assert page.text_content("#source") == ag.emit(spec).source
    assert page.locator("#checks li").count() == 6
    # Causal: the top right corner is a skipped tile, and the top left pair is visible.
    pixel = "([x, y]) => [...mask.getContext('2d').getImageData(x, y, 1, 1).data]"
    assert page.evaluate(pixel, [4, 4]) == [225, 130, 20, 255]
    assert page.evaluate(pixel, [760, 4]) != [225, 130, 20, 255]


def test_a_wrong_kernel_fails_and_cannot_win(page, tmp_path, server):
    """The planted fault is a window that is off by one, in every kernel of the page."""
    hosts.emit(tmp_path, ag.Spec(head_dim=8, window=(77, 0)), SMALL, "--decode")
    html, planted = re.subn(r"(?<=q_idx - )77\b", "78", (tmp_path / "index.html").read_text())
    assert planted
    (tmp_path / "index.html").write_text(html)
    page.goto(server)
    assert verdict(page) == "failed"
    assert "✗ wrong" in page.text_content("tbody")
    assert downloaded(page, tmp_path / "device.json")["tuning"]["winners"] == []


def test_tuning_for_the_browsers_device(page, tmp_path, server):
    spec = ag.Spec(head_dim=4, dtype="bfloat16")
    hosts.emit(tmp_path, spec, SMALL, "--decode")
    page.goto(server)
    assert verdict(page) == "passed"
    page.click("#tune")
    assert verdict(page) == "passed"
    result = downloaded(page, tmp_path / "device.json")
    trials, (winner,) = result["tuning"]["trials"], result["tuning"]["winners"]
    assert len({json.dumps(trial["schedule"]) for trial in trials}) > 4
    assert winner["ms"] <= 1.02 * min(trial["ms"] for trial in trials)

    hosts.emit(tmp_path / "tuned", spec, SMALL, "--decode", "--arch", tmp_path / "device.json")
    program = ag.Program.load(tmp_path / "tuned" / "attention.wgsl")
    assert program.manifest["schedule"] == winner["schedule"]
    picked = page.evaluate("""async () => {
        const { deviceDescriptor, load } = await import("./tuned/attention.js");
        const adapter = await navigator.gpu.requestAdapter();
        return (await load(await adapter.requestDevice(deviceDescriptor(adapter)))).arch;
    }""")
    assert picked == "device.json"
    page.goto(f"{server}/tuned/")
    assert verdict(page) == "passed"
    assert "The module picksdevice.json" in page.text_content("#device")


def test_without_webgpu_the_page_says_so(page, tmp_path, server):
    hosts.emit(tmp_path, ag.Spec(head_dim=4), SMALL, "--decode")
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(server)
    assert verdict(page) == "stopped"
    assert "no WebGPU" in page.text_content("#detail")
    assert "@compute" in page.text_content("#source")
