"""An attention kernel compiler: describe a variant in Python, and get WGSL or CUDA."""

from attngen import scaling, variants
from attngen.api import attention, attention_state, compile, emit, reference, to_device
from attngen.arrays import DeviceArray
from attngen.configs import from_config
from attngen.errors import DeviceError, Error, InputError, UnsupportedError
from attngen.kernel import Kernel
from attngen.kv_cache import append_kv
from attngen.merging import merge_states
from attngen.program import Program
from attngen.rope import Rope
from attngen.schedule import Schedule
from attngen.spec import Input, Spec
from attngen.state import AttentionState
from attngen.tuning import autotune
from attngen.verification import Report, verify

__all__ = [
    "AttentionState",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Input",
    "InputError",
    "Kernel",
    "Program",
    "Report",
    "Rope",
    "Schedule",
    "Spec",
    "UnsupportedError",
    "append_kv",
    "attention",
    "attention_state",
    "autotune",
    "compile",
    "emit",
    "from_config",
    "merge_states",
    "reference",
    "scaling",
    "to_device",
    "variants",
    "verify",
]
