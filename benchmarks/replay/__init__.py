"""Whether the gate would have stopped vllm-ascend's own past memory bugs."""
