"""Scores the gate on random memory faults in real vllm-ascend and vLLM: `make mutate`."""
