"""Schedules that stretch RoPE to longer contexts."""

from attngen.spec.scaling import Dynamic, Frequencies, Linear, Llama3, LongRoPE, YaRN

__all__ = ["Dynamic", "Frequencies", "Linear", "Llama3", "LongRoPE", "YaRN"]
