"""A platform on which vLLM's CUDA wheel runs without a GPU, with its Triton kernels interpreted."""


def platform():
    return "vllm_platform.Platform"
