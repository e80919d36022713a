"""How much of vllm-ascend's own pull-request suite the gate protects, unchanged."""
