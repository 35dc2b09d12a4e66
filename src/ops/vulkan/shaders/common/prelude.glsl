// Every shader defines ARGUMENTS as one of the structures of interface.inc, and then includes this. Shaders have no
// descriptors: like CUDA kernels, they take pointers and follow the pointers that they find in memory.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require

// SignedZeroInfNanPreserve for fp32. Without it a driver may compile away the NaNs that must fail a request.
spirv_execution_mode(capabilities = [4466], 4461, 32);

#define Address uint64_t
#include "common/interface.inc"

layout(push_constant, std430) uniform Launch {
  int first_workgroup;  // a long launch is cut into several dispatches
  int zero;
  ARGUMENTS args;
};

int workgroup() { return first_workgroup + int(gl_WorkGroupID.x); }
int thread() { return int(gl_LocalInvocationIndex); }

int ceil_div(int value, int step) { return (value + step - 1) / step; }

const Address kNull = 0ul;

// A pointer that the host wrote to memory still has the mark of ../../memory.h.
Address from_host_pointer(uint64_t pointer) { return pointer == kNull ? kNull : pointer - (1ul << 55); }

Address advance(Address address, int bytes) { return address + uint(bytes); }
Address row_of(Address first, int row, int stride) { return first + uint64_t(uint(row)) * uint(stride); }
Address row_of(Strided rows, int row) { return row_of(rows.data, row, rows.stride); }

layout(buffer_reference, buffer_reference_align = 1) buffer Bytes { uint8_t at[]; };
layout(buffer_reference, buffer_reference_align = 2) buffer Shorts { uint16_t at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Ints { int at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Longs { uint64_t at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer Pairs { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer Chunks { uvec4 at[]; };

// Mesa's driver for the CPU makes a load whose address all threads share even when they have all branched around it. So
// there each thread adds a zero of its own to the address.
layout(constant_id = 7) const bool kOnCpu = false;
Address for_load(Address array) { return kOnCpu ? advance(array, thread() * zero) : array; }

uint load_byte(Address array, int index) { return uint(Bytes(for_load(array)).at[index]); }
uint load_short(Address array, int index) { return uint(Shorts(for_load(array)).at[index]); }
uint load_word(Address array, int index) { return Words(for_load(array)).at[index]; }
int load_int(Address array, int index) { return Ints(for_load(array)).at[index]; }
float load_float(Address array, int index) { return Floats(for_load(array)).at[index]; }
uint64_t load_long(Address array, int index) { return Longs(for_load(array)).at[index]; }
uvec2 load_pair(Address array, int index) { return Pairs(for_load(array)).at[index]; }
uvec4 load_chunk(Address array, int index) { return Chunks(for_load(array)).at[index]; }

void store_byte(Address array, int index, uint value) { Bytes(array).at[index] = uint8_t(value); }
void store_short(Address array, int index, uint value) { Shorts(array).at[index] = uint16_t(value); }
void store_word(Address array, int index, uint value) { Words(array).at[index] = value; }
void store_int(Address array, int index, int value) { Ints(array).at[index] = value; }
void store_float(Address array, int index, float value) { Floats(array).at[index] = value; }
void store_long(Address array, int index, uint64_t value) { Longs(array).at[index] = value; }
void store_pair(Address array, int index, uvec2 value) { Pairs(array).at[index] = value; }
void store_chunk(Address array, int index, uvec4 value) { Chunks(array).at[index] = value; }

#include "common/numbers.glsl"
