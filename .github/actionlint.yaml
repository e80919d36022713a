# vllm-ascend's runners, for examples/vllm-ascend.yml.
self-hosted-runner:
  labels:
    - linux-aarch64-a2b3-1
    - linux-amd64-cpu-8-hk
