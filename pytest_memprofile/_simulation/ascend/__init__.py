"""The virtual NPU: a stand-in for torch_npu, on which vllm-ascend's own worker runs."""
