"""Build Rust programs around emitted files, and run the plans that they print through wgpu."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import wgpu

needs_rustc = pytest.mark.skipif(not shutil.which("rustc"), reason="rustc is not on PATH")
_USAGE = wgpu.BufferUsage
_STORAGE = _USAGE.STORAGE | _USAGE.COPY_SRC | _USAGE.COPY_DST


def run(folder, hosts, body, edition="2021"):
    """The lines that `body` prints. Any warning fails, and so does any overflow."""
    modules = "".join(f"mod {name};\n" for name in hosts)
    macros = Path(__file__).with_name("print_plan.rs").read_text() * ("print_plan!" in body)
    (folder / "main.rs").write_text(f"{modules}{macros}\nfn main() {{\n{body}\n}}\n")
    flags = ["--edition", edition, "-Dwarnings"]
    subprocess.run(["rustc", *flags, "main.rs"], cwd=folder, check=True)
    return subprocess.check_output([folder / "main"], text=True).splitlines()


def call_source(host, views, sizes, **device):
    """Each view has a `size`, and may have a `buffer`, an `offset`, a `shape` and `strides`."""

    def view(name, parts):
        text = f'View::new(&"{parts.get("buffer", name)}", {parts["size"]})'
        text += f".offset({parts.get('offset', 0)})"
        return text + "".join(
            f".{x}(&{list(parts[x])})" for x in ("shape", "strides") if x in parts
        )

    def size(name, value):
        if name == "q_offset":
            return "Some(Offset::End)" if value == "end" else f"Some(Offset::At({value}))"
        return f"Some({value})" if name == "scale" else value

    def struct(kind, fields, rest="..Default::default()"):
        return f"{kind} {{ {''.join(f'{name}: {value}, ' for name, value in fields)}{rest} }}"

    arguments = [
        struct("Device", ((name, json.dumps(value)) for name, value in device.items())),
        struct("Arrays", ((name, view(name, parts)) for name, parts in views.items()), ""),
        struct("Sizes", ((name, size(name, value)) for name, value in sizes.items())),
    ]
    return f"print_plan!({host}, {', '.join(arguments)});\n"


def plans(folder, hosts, calls):
    return [json.loads(line) for line in run(folder, hosts, "".join(calls))]


class Launcher:
    """What docs/rust.md tells an engine to do with a plan, in wgpu's Python binding."""

    def __init__(self, device):
        self.device, self.pipelines = device, {}

    def pipeline(self, source, entry):
        if (source, entry) not in self.pipelines:
            stage = {"module": self.device.create_shader_module(code=source), "entry_point": entry}
            made = self.device.create_compute_pipeline(layout="auto", compute=stage)
            self.pipelines[source, entry] = made
        return self.pipelines[source, entry]

    def filled(self, content, usage=_STORAGE):
        return self.device.create_buffer_with_data(data=content, usage=usage)

    def launch(self, plan, contents):
        """The buffers' bytes afterwards. Scratch starts as NaN, as an earlier call may leave it."""
        buffers = {name: self.filled(content) for name, content in contents.items()}
        encoder = self.device.create_command_encoder()
        for name, size, clear in plan["scratch"]:
            buffers[f"scratch {name}"] = buffer = self.filled(b"\xff" * size)
            if clear:
                encoder.clear_buffer(buffer, 0, size)
        for source, start, pool, offset, size in plan["copies"]:
            encoder.copy_buffer_to_buffer(buffers[source], start, buffers[pool], offset, size)
        for launch in (x for submission in plan["submissions"] for x in submission):
            buffers["params"] = self.filled(bytes.fromhex(launch["params"]), _USAGE.UNIFORM)
            pipeline = self.pipeline(plan["source"], launch["entry"])
            entries = [
                dict(binding=number, resource=dict(buffer=buffers[name], offset=offset, size=size))
                for number, name, offset, size in launch["bindings"]
            ]
            layout, recorder = pipeline.get_bind_group_layout(0), encoder.begin_compute_pass()
            recorder.set_pipeline(pipeline)
            recorder.set_bind_group(
                0, self.device.create_bind_group(layout=layout, entries=entries)
            )
            recorder.dispatch_workgroups(*launch["grid"])
            recorder.end()
        self.device.queue.submit([encoder.finish()])
        return {name: bytes(self.device.queue.read_buffer(buffers[name])) for name in contents}
