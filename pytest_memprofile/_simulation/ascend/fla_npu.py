from pytest_memprofile._patching import provide_module
def install():
    provide_module("fla_npu");provide_module("fla_npu.ops");provide_module("fla_npu.ops.ascendc",causal_conv1d_fn=None,causal_conv1d_update=None,recurrent_gated_delta_rule=None,chunk_kda_fwd=None,recurrent_kda=None)
