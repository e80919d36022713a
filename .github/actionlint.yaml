# vllm-ascend's runner, for examples/vllm-ascend-npu.yml.
self-hosted-runner:
  labels:
    - linux-aarch64-a2b3-1
