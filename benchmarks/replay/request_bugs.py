"""Public bugs that only a particular request shows, chosen without regard to the gate's workload.

A number is that of a pull request or an issue. Where the code has been rewritten since, the edit
makes the same mistake in its successor. Each test only starts one of `ENGINES` and says hello.
"""

from benchmarks.replay.bugs import Bug
from tests.ascend.checkout import Edit

_SMALL, _EAGER = "Qwen/Qwen3-0.6B", {"enforce_eager": True}

# An eager engine skips the warm-up, which would sample a full batch at the start.
ENGINES = {
    "text": (
        _SMALL,
        4,
        {
            **_EAGER,
            "enable_prompt_embeds": True,
            "enable_sleep_mode": True,
            "additional_config": {"weight_nz_mode": 0},
        },
    ),
    "adapters": (
        _SMALL,
        4,
        {**_EAGER, "enable_lora": True, "max_lora_rank": 64, "max_cpu_loras": 8},
    ),
    "drafts": (
        _SMALL,
        4,
        {
            **_EAGER,
            "max_num_seqs": 1024,
            "speculative_config": {"method": "ngram", "num_speculative_tokens": 7},
        },
    ),
    "images": (
        "Qwen/Qwen2.5-VL-7B-Instruct",
        None,
        {**_EAGER, "max_model_len": 8192, "limit_mm_per_prompt": {"video": 0}},
    ),
    "long-mla": ("deepseek-ai/DeepSeek-V2-Lite", 4, {**_EAGER, "max_model_len": 131072}),
}

_PROMPT_LOGPROBS = "v1/worker/gpu/sample/prompt_logprob.py"
_ENCODER_CACHE = "v1/worker/gpu/mm/encoder_cache.py"
_EMBEDS = "v1/worker/gpu/model_states/prompt_embeds.py"

REQUEST_BUGS = (
    Bug(
        52054,
        "prompt logprobs take a whole step's logits at once",
        "test_hello[text]",
        (Edit(_PROMPT_LOGPROBS, "CHUNK_SIZE = 1024", "CHUNK_SIZE = 2**30", package="vllm"),),
        governs=(_PROMPT_LOGPROBS, "compute_prompt_logprobs_with_chunking"),
        project="vllm",
    ),
    Bug(
        14875,
        "an abort in mid-prompt leaves its logprobs behind",
        "test_hello[text]",
        (
            Edit(
                _PROMPT_LOGPROBS,
                "self.in_progress_prompt_logprobs.pop(req_id, None)",
                "if not self.in_progress_prompt_logprobs.get(req_id):\n    {}",
                "def remove_request",
                package="vllm",
            ),
        ),
        governs=(_PROMPT_LOGPROBS, "compute_prompt_logprobs_with_chunking"),
        project="vllm",
    ),
    Bug(
        57974,
        "a slot keeps its last request's prompt embeddings",
        "test_hello[text]",
        (
            Edit(
                _EMBEDS,
                "self.gpu_tensors[new_req_data.req_id]",
                "self.gpu_tensors[req_index]",
                "def add_request",
                package="vllm",
            ),
        ),
        governs=(_EMBEDS, "add_request"),
        project="vllm",
    ),
    Bug(
        14326,
        "requests for several samples are never forgotten",
        "test_hello[text]",
        (
            Edit(
                "v1/engine/output_processor.py",
                "self.parent_requests.pop(parent_req.request_id, None)",
                "pass",
                "def _finish_request",
                package="vllm",
            ),
        ),
        limit="it keeps less than the 16 KiB a request that `request_leak` allows",
        project="vllm",
    ),
    Bug(
        15248,
        "sleep keeps the blocks that requests left in the allocator",
        "test_hello[text]",
        (Edit("device_allocator/camem.py", "torch.npu.empty_cache()", "pass", "def sleep"),),
        project="vllm",
    ),
    Bug(
        41845,
        "adapters are loaded to the device, not the host",
        "test_hello[adapters]",
        (
            Edit(
                "lora/worker_manager.py",
                'device="cpu"',
                "device=self.device",
                ".from_local_checkpoint(",
                package="vllm",
            ),
        ),
        governs=("lora/lora_model.py", "from_lora_tensors"),
        project="vllm",
    ),
    Bug(
        13507,
        "the profile run leaves out the sampler",
        "test_hello[adapters]",
        (
            Edit(
                "v1/worker/gpu/model_runner.py",
                "self._dummy_sampler_run(sample_hidden_states)",
                "self.model.compute_logits(sample_hidden_states)",
                "def profile_run",
                package="vllm",
            ),
        ),
        governs=("gpu/sample/sampler.py", "apply_sampling_params"),
        project="vllm",
    ),
    Bug(
        48630,
        "all of a batch's drafts are verified in one float32 copy",
        "test_hello[drafts]",
        (
            Edit(
                "v1/worker/gpu/spec_decode/rejection_sampler.py",
                "get_max_chunk_logits(logits.shape[1])",
                "len(logits)",
                "def __call__",
                package="vllm",
            ),
        ),
        governs=("gpu/sample/sampler.py", "apply_sampling_params"),
        project="vllm",
    ),
    Bug(
        15294,
        "the worker keeps finished requests' images on the host",
        "test_hello[images]",
        (
            Edit(_ENCODER_CACHE, "self.mm_features.pop(req_id, None)", "pass", package="vllm"),
            # Today's code also lets go of the pixels after the prompt.
            Edit(
                _ENCODER_CACHE,
                "features[input_id] = replace(",
                "if data is not None:\n    {}",
                "def update_encoder_inputs",
                package="vllm",
            ),
        ),
        project="vllm",
    ),
    Bug(
        25290,
        "MLA expands 128k tokens of context at once, not 64k",
        "test_hello[long-mla]",
        (
            Edit(
                "attention/mla_v1.py",
                "self.chunked_prefill_workspace_size if",
                "2 * {}",
                "def build_chunked_metadata",
            ),
        ),
        governs=("attention/mla_v1.py", "_compute_prefill_context"),
        project="vllm",
    ),
)
