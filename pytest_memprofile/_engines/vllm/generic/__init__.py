"""A vLLM platform that runs vLLM's own GPU worker and model runner on the virtual device."""
