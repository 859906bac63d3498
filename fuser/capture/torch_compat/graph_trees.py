"""torch's CUDA graph trees. They import much of Inductor, so only the modes that replay import this."""

from __future__ import annotations

from fuser.capture.torch_compat.names import private

record = private("torch._inductor.cudagraph_trees:cudagraphify_impl")
manager_of = private("torch._inductor.cudagraph_trees:get_manager")
updated_inputs = private("torch._dynamo.backends.cudagraphs:find_input_mutations")
stack_traces = private("torch._dynamo.backends.cudagraphs:get_stack_traces")
placeholders = private("torch._inductor.cudagraph_utils:get_placeholder_info")
count_saved = private("torch._inductor.utils:count_tangents")
first_uncapturable = private("torch._inductor.utils:get_first_incompatible_cudagraph_node")
