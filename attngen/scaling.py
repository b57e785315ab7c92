"""Schedules that stretch RoPE to longer contexts."""

from attngen.spec.scaling import Frequencies, Linear, Llama3, LongRoPE, YaRN

__all__ = ["Frequencies", "Linear", "Llama3", "LongRoPE", "YaRN"]
