"""A WebGPU host that knows a kernel by its source alone, and lets the device find the layouts."""

import math
import re
import struct

import numpy as np
import wgpu

FUNCTIONS = {
    "ceil_div": lambda a, b: -(-a // b),
    "choose": lambda condition, a, b: a if condition else b,
    "min": min,
    "max": max,
}
ARRAY = r"^  (\w+) +(\w+)\[(.*)\], (\w+)(?:.*, (\w+)\{(.*)\}(\w*))?"


def launch(device, source, arrays, **sizes):
    """Runs every pass on packed `arrays`, and returns those that it writes."""
    header = "\n".join(line[3:] for line in source.partition("\n\n")[0].splitlines())
    header = re.sub(r"\n {4}", " ", header).replace(" + ", "+")
    values = dict(sizes)

    def value(formula):
        return eval(formula.replace("if(", "choose("), FUNCTIONS, values)

    declared = re.findall(ARRAY, header, re.MULTILINE)
    contents = {}
    for name, _, shape, role, start, axes, end in declared:
        if role != "scratch":
            array = contents[name] = np.ascontiguousarray(arrays[name])
            array = array.reshape((1,) * (len(_listed(shape)) - array.ndim) + array.shape)
            pairs = zip(_listed(shape), array.shape, strict=False)
            values |= {size: n for size, n in pairs if size.startswith(f"{name}_size")}
            strides = zip(axes.split(",") if axes else (), array.strides, strict=False)
            values |= {f"{start}{axis}{end}": n // array.itemsize for axis, n in strides}
    for line in re.findall(r"^  \w+ = .*", header, re.MULTILINE):
        for name, formula in (x.split(" = ") for x in _listed(line.strip())):
            values[name] = sizes.get(name, value(formula))
    for name, dtype, shape, role, *_ in declared:
        if role == "scratch":
            count = math.prod(map(value, _listed(shape)))
            contents[name] = np.zeros(count, np.uint16 if dtype.endswith("16") else np.uint32)

    passes = re.findall(r"^  (\w+): grid (.*), \d+ threads; binds (.*)", header, re.MULTILINE)
    usage = wgpu.BufferUsage
    buffers = {}
    for names in set(re.findall(r"\d=([a-z][\w+]*)", " ".join(x[2] for x in passes))):
        data = b""
        for name in names.split("+"):
            values[f"{name}_start"] = len(data) // 4
            data += contents[name].tobytes() + bytes(-contents[name].nbytes % 16)
        buffers[names] = device.create_buffer_with_data(
            data=data, usage=usage.STORAGE | usage.COPY_SRC
        )
    fields = re.findall(r"(\w+): ([if])32", re.search(r"struct Params \{[^}]*", source)[0])
    params = b"".join(struct.pack(f"<{kind}", values[name]) for name, kind in fields)
    buffers["Params"] = device.create_buffer_with_data(data=params, usage=usage.UNIFORM)

    module = device.create_shader_module(code=source.replace("enable subgroups;", ""))
    encoder = device.create_command_encoder()
    for entry, grid, bindings in passes:
        compute = {"module": module, "entry_point": entry}
        pipeline = device.create_compute_pipeline(layout="auto", compute=compute)
        entries = [
            {"binding": int(number), "resource": {"buffer": buffers[name]}}
            for number, name in re.findall(r"(\d+)=([\w+]+)", bindings)
        ]
        # An automatic layout refuses a binding too many, as it does one too few.
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        recorder = encoder.begin_compute_pass()
        recorder.set_pipeline(pipeline)
        recorder.set_bind_group(0, group)
        recorder.dispatch_workgroups(*value(grid))
        recorder.end()
    device.queue.submit([encoder.finish()])
    written = {x[0]: contents[x[0]] for x in declared if x[3] in ("output", "updated")}
    data = {name: device.queue.read_buffer(buffers[name]) for name in written}
    return {n: np.frombuffer(data[n], x.dtype, x.size).reshape(x.shape) for n, x in written.items()}


def _listed(text):
    """Split at the commas that are outside all brackets."""
    parts = [""]
    for part in text.split(", "):
        is_open = parts[-1].count("(") > parts[-1].count(")")
        parts = [*parts[:-1], f"{parts[-1]}, {part}"] if is_open else [*parts, part]
    return parts[1:]
