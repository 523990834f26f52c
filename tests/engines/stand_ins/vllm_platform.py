"""See vllm_on_cpu, which vLLM imports too early for this."""

import torch
from triton.runtime import interpreter
from vllm.platforms.cpu import CpuPlatform

NARROW = {
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "bf16": (torch.bfloat16, torch.uint16),
}


def convert_float(values, source, target, rounding, others=interpreter._convert_float):
    """Triton's interpreter truncates to bfloat16, and in FP8 loses the carry of a rounding."""
    if not source.is_fp32() or target.name not in NARROW:
        return others(values, source, target, rounding)
    dtype, bits = NARROW[target.name]
    return torch.tensor(values).to(dtype).view(bits).numpy()


interpreter._convert_float = convert_float


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on a GPU, the back end is asked whether it can serve the model."""
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=cls.hopper(), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @staticmethod
    def hopper():
        from vllm.platforms.interface import DeviceCapability

        return DeviceCapability(9, 0)

    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda *_: None

    @classmethod
    def check_and_update_config(cls, config):
        """Undoes what vLLM turns off for its own latent attention on CPUs."""
        scheduler, cache = config.scheduler_config, config.cache_config
        tokens = scheduler.max_num_batched_tokens
        super().check_and_update_config(config)
        scheduler.max_num_batched_tokens = tokens
        scheduler.enable_chunked_prefill = cache.enable_prefix_caching = True
