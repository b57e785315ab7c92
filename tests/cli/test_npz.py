"""Array files as people save them, and as they get damaged."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import attngen as ag
from attngen.cli import array_files
from tests.support.backends import assert_close, qkv
from tests.support.commands import attngen

pytestmark = pytest.mark.usefixtures("in_a_folder")

ARRAYS = dict(zip("qkv", qkv(2, 9, 8), strict=True))
RUN = "run in.npz -o out.npz --causal --target wgsl"


def saved(save, *unnamed, **named):
    content = io.BytesIO()
    save(content, *unnamed, **named)
    return content.getvalue()


def each(change):
    return saved(np.savez, **{name: change(x) for name, x in ARRAYS.items()})


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


PLAIN = saved(np.savez, **ARRAYS)
MEMBERS = {f"{name}.npy": saved(np.save, x) for name, x in ARRAYS.items()}
READ = {
    "compressed": saved(np.savez_compressed, **ARRAYS),
    "float64": each(lambda x: x.astype(float)),
    "Fortran order": each(np.asfortranarray),
    "big-endian": each(lambda x: x.astype(">f4")),
    "all three": each(lambda x: np.asfortranarray(x, ">f8")),
    "zipped on a Mac": zipped(MEMBERS | {"__MACOSX/._q.npy": b"\0\5", "notes.txt": b"mine"}),
    "with more": saved(np.savez, **ARRAYS, causal=True, q_offset="end", scale=[8**-0.5]),
    "big-endian lengths": saved(np.savez, **ARRAYS, kv_lens=np.array([9], ">u8")),
}
REFUSED = {
    "or no .npz file": b"",
    "Write one with numpy.savez": MEMBERS["q.npy"],
    "not a zip file": b"q,k,v\n1,2,3\n",
    "it holds nothing": zipped({"model/data.pkl": b"."}),
    "it is damaged": PLAIN[:-40],
    "'q.npy' is damaged": PLAIN[:400] + bytes([PLAIN[400] ^ 1]) + PLAIN[401:],
    "'q' is damaged": zipped({"q.npy": MEMBERS["q.npy"][:-4]}),
    "'mask' is damaged or of a type that is not read": saved(np.savez, **ARRAYS, mask=None),
    "Name the arrays": saved(np.savez, *ARRAYS.values()),
    "must hold floats; found int64": each(lambda x: x.astype(np.int64)),
    "must hold floats; found complex64": each(lambda x: x.astype(np.complex64)),
    "too large for float32": each(lambda x: x.astype(float) * 1e100),
    "That is read from --window only": saved(np.savez, **ARRAYS, window=[1, 0]),
    "Did you mean 'mask'": saved(np.savez, **ARRAYS, MASK=np.ones((9, 9), bool)),
}


@pytest.mark.parametrize("way", READ)
def test_how_a_file_is_saved_makes_no_difference(way):
    Path("in.npz").write_bytes(READ[way])
    attngen(RUN)
    with np.load("out.npz") as written:
        assert written.files == ["out"]
        assert_close(written["out"], *ARRAYS.values(), causal=True)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_names_the_cause(cause):
    Path("in.npz").write_bytes(REFUSED[cause])
    assert cause in attngen(RUN, 2).stderr
    assert not Path("out.npz").exists()


def test_bfloat16_keeps_its_type():
    q = ARRAYS["q"].astype("bfloat16")
    np.savez("in.npz", q=q)
    found = array_files.read_arrays(Path("in.npz"))["q"]
    assert (found.dtype, found.tobytes()) == (q.dtype, q.tobytes())


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


def test_nothing_is_unpickled():
    np.savez("in.npz", **ARRAYS, extra=np.array([LeavesAMark()]))
    assert "Save it as plain numbers" in attngen(RUN, 2).stderr
    assert not Path("mark").exists()


def test_a_file_that_expands_too_far_is_not_read(monkeypatch):
    monkeypatch.setattr(array_files, "FREE_EXPANSION", 2**20)
    np.savez("plain.npz", q=np.zeros(2**18))
    assert array_files.read_arrays(Path("plain.npz"))["q"].nbytes == 2**21
    np.savez_compressed("in.npz", q=np.zeros(2**18))
    monkeypatch.delattr(np.lib.format, "read_array")
    assert "save it without compression" in attngen(RUN, 2).stderr


def test_a_shape_beyond_any_memory():
    header = {"descr": "<f4", "fortran_order": False, "shape": (2**30, 2**30)}
    member = saved(np.lib.format.write_array_header_1_0, header)
    Path("in.npz").write_bytes(zipped({"q.npy": member}))
    assert "damaged" in attngen(RUN, 2).stderr


@pytest.mark.parametrize("way", ["compressed", "Fortran order"])
def test_random_damage_is_refused_or_harmless(way):
    rng, path = np.random.default_rng(0), Path("in.npz")
    for _ in range(400):
        content = bytearray(READ[way])
        content[rng.integers(len(content))] = rng.integers(256)
        path.write_bytes(content)
        try:
            found = array_files.read_arrays(path)
        except ag.InputError:
            continue
        assert list(found) == list(ARRAYS)
        for name, array in found.items():
            np.testing.assert_array_equal(array, ARRAYS[name])


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("attention_mask", "Its equivalent is 'mask'"),
        ("key_padding_mask", "Here True means visible"),
        ("is_causal", "Its equivalent is --causal"),
        ("softmax_scale", "Its equivalent is 'scale'"),
        ("alibi_slopes", "variants.alibi"),
        ("author", "--ignore"),
    ],
)
def test_an_array_that_is_not_used_is_refused(name, advice):
    np.savez("in.npz", **ARRAYS, **{name: 1})
    assert advice in attngen(RUN, 2).stderr
    assert not Path("out.npz").exists()
    attngen(f"{RUN} --ignore {name}")
    assert_close(np.load("out.npz")["out"], *ARRAYS.values(), causal=True)


def test_a_setting_in_the_file_must_agree_with_the_spec():
    np.savez("in.npz", **ARRAYS, causal=True)
    for causal, status in ((False, 2), (True, 0)):
        Path("spec.json").write_text(ag.Spec(head_dim=8, causal=causal).to_json())
        attngen("run in.npz -o out.npz --spec spec.json --target wgsl", status)


@pytest.mark.parametrize("command", ["verify", "bench", "autotune", "mask", "emit --host js -o d"])
def test_inputs_hold_nothing_that_is_not_used(command):
    np.savez("in.npz", kv_lens=[3])
    assert "in.npz holds" in attngen(f"{command} --target wgsl --inputs in.npz", 2).stderr


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_safetensors_in_and_out(dtype):
    arrays, mask = {name: x.astype(dtype) for name, x in ARRAYS.items()}, np.tri(9, dtype=bool)
    safetensors.numpy.save_file(arrays | {"mask": mask, "scale": np.array(0.5)}, "in.safetensors")
    attngen("run in.safetensors -o out.safetensors --target wgsl")
    out = array_files.read_arrays(Path("out.safetensors"))["out"]
    assert out.dtype.name == dtype
    assert_close(out, *arrays.values(), mask=mask, scale=0.5)


def test_safetensors_that_cannot_be_read():
    command, whole = "run in.safetensors -o out.npz", safetensors.numpy.save(ARRAYS)
    assert "No such file" in attngen(command, 2).stderr
    for content in (b"", whole[:-4], PLAIN):
        Path("in.safetensors").write_bytes(content)
        assert "damaged, or no .safetensors file" in attngen(command, 2).stderr
    safetensors.numpy.save_file(ARRAYS | {"q": ARRAYS["q"].astype("float8_e5m2")}, "in.safetensors")
    assert "'q' is damaged or of a type" in attngen(command, 2).stderr
