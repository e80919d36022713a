"""Each bug, put back into today's vllm-ascend. A number is that of the pull request that fixed it.

Where the code has been rewritten since, the edit makes the same mistake in its successor.
"""

from dataclasses import dataclass

from tests.ascend.checkout import Edit


@dataclass(frozen=True)
class Bug:
    number: int | None  # None for a mistake that nobody has published
    what: str
    test: str  # in test_engines.py
    edits: tuple[Edit, ...]
    # The function whose memory the edit decides, where the edit allocates nothing itself.
    governs: tuple[str, str] | None = None
    limit: str | None = None  # why the virtual NPU may be unable to show it
    project: str = "vllm-ascend"
    figure: str | None = None  # what the failure must name, where no line allocates

    @property
    def name(self) -> str:
        return str(self.number or self.edits[0].file.rpartition("/")[2].removesuffix(".py"))


WORKER, MLA, GRAPH = "worker/worker.py", "attention/mla_v1.py", "compilation/updatable_graph.py"
CONTEXT = "ascend_forward_context.py"

BUGS = (
    Bug(
        7427,
        "a second instance is charged the first one's memory",
        "test_two_instances",
        (
            Edit(
                WORKER,
                "= self.requested_memory",
                "{} - self.init_snapshot.non_torch_memory",
                "def determine_available_memory",
            ),
        ),
        governs=(WORKER, "determine_available_memory"),
    ),
    Bug(
        7107,
        "each rank opens a context on device 0",
        "test_experts_in_parallel",
        (Edit(WORKER, "adapt_patch()", "{}\ntorch.npu.current_stream()"),),
    ),
    Bug(
        14250,
        "MTP's buffer is made with speculation off",
        "test_deepseek_v4",
        (
            Edit(
                "models/deepseek_v4/model.py",
                "and spec_config is not None",
                "",
                "self._mtp_hidden_buffer: ",
            ),
            Edit(
                "models/deepseek_v4/model.py",
                "and speculator_uses_target_hidden_states(spec_config)",
                "",
                "self._mtp_hidden_buffer: ",
            ),
        ),
        governs=("deepseek_v4/model.py", "__init__"),
    ),
    Bug(
        8111,
        "each captured graph keeps its attention workspace",
        "test_mla_with_graphs",
        (Edit(GRAPH, "weak_ref_tensors(self.capture_resources)", "dict(self.capture_resources)"),),
        governs=(MLA, "_forward_decode"),
    ),
    Bug(
        3743,
        "graphs hold their parameters' tensors strongly",
        "test_mla_with_graphs",
        (Edit(GRAPH, "weak_ref_tensors(kwargs)", "dict(kwargs)"),),
        governs=(MLA, "_forward_decode"),
    ),
    Bug(
        4779,
        "each layer builds a mask of its own",
        "test_mla_with_graphs",
        (
            Edit(
                MLA,
                "if attn_metadata is None:",
                "if attn_metadata and attn_metadata.num_prefills and not hasattr(self, 'mask'):\n"
                "    self.mask = hidden_states.new_ones(512, 512).triu(1)\n{}",
                "def forward_mqa",
            ),
        ),
    ),
    Bug(
        2319,
        "an unused square mask is made at long context",
        "test_mla_with_graphs",
        (
            Edit(
                MLA,
                "attn_mask=self.attn_mask_builder.get_splitfuse_attn_mask(),",
                "attn_mask=torch.ones((common_attn_metadata.max_seq_len,) * 2, "
                "dtype=torch.bfloat16, device=self.device) if self.num_prefills else None,",
                "num_prefills=self.num_prefills,",
            ),
        ),
    ),
    Bug(
        3132,
        "hidden states are kept past each MoE layer",
        "test_experts_in_parallel",
        (
            Edit(
                "ops/fused_moe/routed_experts.py",
                "prepare_output = moe_comm_method.prepare(",
                "self.before_dispatch = hidden_states\n{}",
            ),
        ),
        governs=("ops/layernorm.py", "forward_oot"),
    ),
    Bug(
        3720,
        "the MC2 buffer has no bound",
        "test_experts_in_parallel",
        (Edit(CONTEXT, "_MC2_TOKENS_PER_RANK_LIMIT = ", "{}2**30  # "),),
        governs=("token_dispatcher.py", "token_dispatch"),
    ),
    Bug(
        6610,
        "the indexer's KV pages are about as large as MLA's, and mostly unused",
        "test_sparse_attention",
        (Edit("attention/indexer.py", "Spec(**spec_fields", "{} | {'head_size': 512}"),),
        governs=("v2/attn_utils.py", "_allocate_int8_cache_tensor"),
    ),
    Bug(
        3760,
        "a hybrid model's layers do not share their KV buffer",
        "test_hybrid",
        (
            Edit(
                "worker/v2/attn_utils.py",
                "hybrid_backing[start : start + layer_size]",
                "hybrid_backing.new_zeros(layer_size)",
                "def _allocate_kv_cache",
            ),
        ),
    ),
    Bug(
        5855,
        "images of many sizes fragment the allocator",
        "test_images_of_many_sizes",
        (
            Edit(
                "platform.py",
                'os.environ["PYTORCH_NPU_ALLOC_CONF"] = npu_alloc_configs',
                "pass",
                "def _set_pytorch_npu_alloc_env",
            ),
        ),
    ),
    Bug(
        9585,
        "sleep leaves graphs and HCCL's buffers behind",
        "test_sleep",
        (Edit(WORKER, "if cleanup_enabled:", "if False:", "def sleep"),),
    ),
)

_RUNNER = "v1/worker/gpu/model_runner.py"

# A test that only says hello shows none of these by itself.
AT_LIMITS = (
    Bug(
        None,
        "attention makes a bias of heads × tokens × tokens",
        "test_hello[8b]",
        (
            Edit(
                "attention/attention_v1.py",
                "# Initialize key_cache and value_cache from kv_cache if not already set.",
                "bias = query.new_empty(query.shape[1], num_tokens, num_tokens)\n{}",
            ),
        ),
    ),
    Bug(
        None,
        "the MLP's activation clones its input",
        "test_hello[0.6b]",
        (Edit("ops/activation.py", "out = torch_npu.npu_swiglu(x)", "x = x.clone()\n{}"),),
    ),
    Bug(
        15920,
        "the profile run is cut to 2,048 tokens",
        "test_hello[8b]",
        (
            Edit(
                "worker/v2/model_runner.py",
                "self.max_num_tokens = profile_tokens",
                "self.max_num_tokens = min(profile_tokens, 2048)",
            ),
        ),
        figure="the profile run takes",
    ),
    Bug(
        14469,
        "LoRA's slots are made after the weights are counted",
        "test_hello[8b-lora]",
        (
            Edit(_RUNNER, "if self.lora_config:", "if False:", "def load_model", "vllm"),
            Edit(
                _RUNNER,
                "self.model_memory_usage = m.consumed_memory",
                "{}\nself.model = self.load_lora_model(self.model, self.vllm_config, self.device)",
                package="vllm",
            ),
        ),
        project="vllm",
        figure="figure for weights",
    ),
    Bug(
        6325,
        "finished requests keep their KV blocks",
        "test_hello[0.6b]",
        (
            Edit(
                "v1/core/sched/scheduler.py",
                "self._free_request_blocks(request)",
                "pass",
                "def _free_blocks",
                "vllm",
            ),
        ),
        figure="KV blocks",
    ),
    Bug(
        16283,
        "the grammar cache has no bound",
        "test_hello[0.6b]",
        (
            Edit(
                "v1/structured_output/backend_xgrammar.py",
                "cache_limit_bytes=vllm.envs.VLLM_XGRAMMAR_CACHE_MB * 1024 * 1024,",
                "",
                package="vllm",
            ),
        ),
        project="vllm",
        figure="cache of compiled grammars",
    ),
)
