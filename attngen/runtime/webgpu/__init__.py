"""WebGPU devices, through wgpu or Dawn."""
