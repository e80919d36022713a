"""`memprofile compare` end to end, on a repository made from the released vllm-ascend."""
