target_sources(sluice_ops PRIVATE
  cuda/add_norm.cu
  cuda/attention_prompt.cu
  cuda/attention_reply.cu
  cuda/backend.cpp
  cuda/expert_prompt.cu
  cuda/expert_reply.cu
  cuda/gather.cu
  cuda/gemm.cu
  cuda/linear_reply.cu
  cuda/prepare_heads.cu
  cuda/route.cu
  cuda/sample.cu
  cuda/select_blocks.cu)
