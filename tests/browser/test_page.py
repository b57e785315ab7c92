"""The emitted page and module in headless Chromium."""

import json
import re

import pytest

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


def picked_by(page, module):
    script = """async (module) => {
        const { deviceDescriptor, load } = await import(module);
        const adapter = await navigator.gpu.requestAdapter();
        return (await load(await adapter.requestDevice(deviceDescriptor(adapter)))).arch;
    }"""
    return page.evaluate(script, module)


@pytest.fixture(scope="module")
def plain_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    hosts.emit(
        folder, ag.Spec(head_dim=4, causal=True), "--host js --q-len 256 --heads 1 --arch mobile"
    )
    return (folder / "index.html").as_uri()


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
    assert page.text_content("#source") == ag.emit(spec, offsets=True).source
    assert page.locator("#checks li").count() == 6
    assert page.is_visible("#cpu")
    assert "document_ids held random values" in page.text_content("#mask-caveat")
    assert "brings its own kv_lens" in page.text_content("#mask-caveat")
    # Causal: the top right corner is a skipped tile, and the top left pair is visible.
    pixel = "([x, y]) => [...mask.getContext('2d').getImageData(x, y, 1, 1).data]"
    assert page.evaluate(pixel, [4, 4]) == [225, 130, 20, 255]
    assert page.evaluate(pixel, [760, 4]) != [225, 130, 20, 255]


def test_a_wrong_kernel_fails_and_cannot_win(page, tmp_path, server):
    """The planted fault is a window that is off by one, in every kernel of the page."""
    hosts.emit(tmp_path, spec := ag.Spec(head_dim=8, window=(77, 0)), SMALL, "--decode")
    html, planted = re.subn(r"(?<=q_idx - )77\b", "78", (tmp_path / "index.html").read_text())
    assert planted
    (tmp_path / "index.html").write_text(html)
    page.goto(server)
    assert verdict(page) == "failed"
    assert "✗ wrong" in page.text_content("tbody")
    assert "Decode: no kernel passed" in page.text_content("#gain")
    assert downloaded(page, tmp_path / "device.json")["tuning"]["winners"] == []
    refused = hosts.emit(
        tmp_path, spec, SMALL, "--decode", "--arch", tmp_path / "device.json", status=2
    )
    assert "No decode kernel passed" in refused.stderr


def test_tuning_for_the_browsers_device(page, tmp_path, server):
    spec = ag.Spec(head_dim=4, dtype="bfloat16")
    hosts.emit(tmp_path, spec, SMALL, "--decode")
    page.goto(server)
    assert verdict(page) == "passed"
    page.locator("#decode > table tr:has-text('desktop')").press("Enter")
    chosen = page.text_content("#source")
    assert "--family decode_subgroup" in chosen
    page.evaluate("source.scrollTop = 300; document.querySelector('[aria-current=true]').focus()")
    page.dispatch_event("#tune", "click")
    assert page.is_disabled("#download")
    assert verdict(page) == "passed"
    assert (page.text_content("#source"), page.evaluate("source.scrollTop")) == (chosen, 300)
    assert page.evaluate("document.activeElement.ariaCurrent") == "true"
    result = downloaded(page, tmp_path / "device.json")
    trials, (winner,) = result["tuning"]["trials"], result["tuning"]["winners"]
    assert len({json.dumps(trial["schedule"]) for trial in trials}) > 4
    assert winner["ms"] <= 1.02 * min(trial["ms"] for trial in trials)
    gain = trials[0]["ms"] / winner["ms"]
    said = f"is {gain:.2f} times as fast as the one in use" if gain > 1 else "no gain"
    assert said in page.text_content("#gain")

    hosts.emit(tmp_path / "tuned", spec, SMALL, "--decode", "--arch", tmp_path / "device.json")
    program = ag.Program.load(tmp_path / "tuned" / "attention.wgsl")
    assert program.manifest["schedule"] == winner["schedule"]
    assert picked_by(page, "./tuned/attention.js") == "device.json"
    page.goto(f"{server}/tuned/")
    assert verdict(page) == "passed"
    assert "The module picksdevice.json" in page.text_content("#device")


@pytest.mark.parametrize(
    ("script", "cause", "step"),
    [
        ("delete Navigator.prototype.gpu", "has no WebGPU", "Safari 26"),
        ("GPU.prototype.requestAdapter = async () => null", "no adapter", "graphics acceleration"),
        (
            "delete Navigator.prototype.gpu; delete isSecureContext; isSecureContext = false",
            "secure page",
            "https",
        ),
    ],
)
def test_without_webgpu_the_page_gives_a_next_step(page, plain_page, script, cause, step):
    page.add_init_script(script)
    page.goto(plain_page)
    assert verdict(page) == "unavailable"
    assert cause in page.text_content("#detail")
    assert step in page.text_content("#advice")
    assert page.locator("h2:visible").all_text_contents() == ["Mask", "Source"]
    assert page.locator("button:visible").all_text_contents() == ["Copy"]
    page.select_option("#choice", index=0)
    assert "--family decode_" in page.text_content("#source")


def test_the_legend_explains_every_colour(page, plain_page):
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(plain_page)
    page.wait_for_selector("#mask-legend li")
    swatches = page.locator("#mask-legend i").evaluate_all(
        "all => all.map((i) => i.style.background)"
    )
    areas = page.evaluate("""() => {
        const { data } = mask.getContext("2d").getImageData(0, 0, mask.width, mask.height);
        const areas = {};
        for (let i = 0; i < data.length; i += 4) {
            const colour = `rgb(${data.slice(i, i + 3).join(", ")})`;
            areas[colour] = (areas[colour] ?? 0) + 4 / data.length;
        }
        return areas;
    }""")
    # The rest are the tiles' edges, which have the legend's last line.
    assert {colour for colour, area in areas.items() if area > 0.03} == set(swatches[:-1])
    assert page.is_hidden("#mask-caveat")


def test_on_a_phone_all_is_in_view_and_the_source_is_copied(page, plain_page):
    page.set_viewport_size({"width": 390, "height": 844})
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(plain_page)
    assert verdict(page) == "passed"
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    cells = page.locator("td.outcome:visible, td.time:visible").all()
    assert len(cells) >= 4
    assert all(0 < (box := x.bounding_box())["x"] < 390 - box["width"] for x in cells)
    page.click("#decode tr:has-text('in use')")
    page.wait_for_function("copy.getBoundingClientRect().bottom < 400")
    page.click("#copy")
    page.wait_for_selector("#copy:text('Copied')")
    assert page.evaluate("navigator.clipboard.readText()") == page.text_content("#source")
    assert "--family decode_" in page.text_content("#source")


def test_a_lost_device_keeps_the_checks_and_the_run_goes_on(page, plain_page, tmp_path):
    """It is lost while the first kernel is timed."""
    page.add_init_script("""
        const { requestDevice } = GPUAdapter.prototype;
        GPUAdapter.prototype.requestDevice = async function (descriptor) {
            GPUAdapter.prototype.requestDevice = requestDevice;
            const device = await requestDevice.call(this, descriptor);
            device.queue.onSubmittedWorkDone = async () => device.destroy();
            return device;
        };
    """)
    page.goto(plain_page)
    assert verdict(page) == "stopped"
    assert page.text_content("#verdict") == "The device was lost"
    assert page.locator("#checks li:has-text('✓')").count() == 6
    assert page.is_disabled("#download")
    page.click("#resume")
    assert verdict(page) == "failed"
    trials = downloaded(page, tmp_path / "device.json")["tuning"]["trials"]
    assert [trial["ok"] for trial in trials] == [False] + [True] * (len(trials) - 1)
    assert page.locator("td:text('✗ device lost')").count() == 1


def test_a_shape_too_large_to_time_leaves_the_checks(page, tmp_path, server):
    hosts.emit(
        tmp_path, ag.Spec(head_dim=4), "--host js --decode --heads 2 --q-len 1 --kv-len 100000"
    )
    limit = (
        "Object.defineProperty(GPUSupportedLimits.prototype, 'maxBufferSize', { value: 2 ** 21 })"
    )
    page.add_init_script(limit)
    page.goto(server)
    assert verdict(page) == "passed"
    assert "3,200,000 bytes is too large" in page.text_content("#decode .notice")
    assert page.locator("#checks li:has-text('✓')").count() == 6
    assert page.is_hidden("#tune")
    assert "Shortened from 1 × 100,000" in page.text_content("#mask-caveat")
    (winner,) = downloaded(page, tmp_path / "device.json")["tuning"]["winners"]
    assert (winner["arch"]["name"], "ms" in winner) == ("portable", False)


def test_in_use_is_what_load_picks_when_a_shader_does_not_compile(page, tmp_path, server):
    hosts.emit(tmp_path, ag.Spec(head_dim=4), SMALL, "--decode", "--arch", "desktop")
    page.add_init_script("""
        const { createShaderModule } = GPUDevice.prototype;
        GPUDevice.prototype.createShaderModule = function ({ code }) {
            const breaks = code.includes("--arch desktop");
            return createShaderModule.call(this, { code: breaks ? "nonsense" : code });
        };
    """)
    page.goto(server)
    assert verdict(page) == "failed"
    assert picked_by(page, "./attention.js") == "portable"
    assert page.locator("tr:has-text('in use') b").all_text_contents() == ["portable"]
    assert "Not desktopA shader did not compile" in page.text_content("#device")
    assert "uses none of them" in page.text_content("#detail")
