// For the shaders outside the baseline, which use cooperative matrices of fp16, the one type that every device with
// matrices has. It comes before the prelude. Shared arrays must all be multiples of 16 bytes: NVIDIA's compiler puts
// them end to end, and its matrices then need that alignment.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_basic : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#pragma use_vulkan_memory_model

layout(constant_id = 1) const int kM = 16;  // each of these three is 8 or 16
layout(constant_id = 2) const int kN = 16;
layout(constant_id = 4) const int kK = 16;
layout(constant_id = 5) const int kSubgroups = 4;

#define LeftMatrix coopmat<float16_t, gl_ScopeSubgroup, kM, kK, gl_MatrixUseA>
#define RightMatrix coopmat<float16_t, gl_ScopeSubgroup, kK, kN, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, kM, kN, gl_MatrixUseAccumulator>

const int kByRows = gl_CooperativeMatrixLayoutRowMajor;
const int kByColumns = gl_CooperativeMatrixLayoutColumnMajor;
