// Every failure, of an argument or of CUDA, is thrown as this.
struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Axes = std::vector<int64_t>;

// An array in device memory. Leave out `shape` where the sizes give it, and `strides`, which count
// elements, if it is packed.
template <class Pointer>
struct Array {
  Array(Pointer data = nullptr, Axes shape = {}, Axes strides = {})
      : data(data), shape(std::move(shape)), strides(std::move(strides)) {}
  Pointer data;
  Axes shape, strides;
};
using Input = Array<const void*>;
using Output = Array<void*>;

// As a q_offset: the last query stands at the last key.
constexpr int64_t AT_END = INT64_MIN;

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw Error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status));
}

inline int current_device() {
  int device = 0;
  check(cudaGetDevice(&device), "finding the device");
  return device;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()), "querying the device");
  return value;
}

// ---- Formulas ----

using Operands = std::initializer_list<int64_t>;

// Stops growing well before it could overflow, so that a precondition sees a large number.
template <class Factors = Operands>
int64_t product(const Factors& factors) {
  constexpr int64_t HUGE_SIZE = int64_t(1) << 59;
  int64_t result = 1;
  for (int64_t factor : factors) {
    result = factor && result > HUGE_SIZE / factor ? HUGE_SIZE : result * factor;
  }
  return result;
}

inline int64_t least(Operands operands) { return (std::min)(operands); }
inline int64_t most(Operands operands) { return (std::max)(operands); }
// A zero divisor gives 0, so that it is a precondition that names the fault.
inline int64_t floor_div(int64_t a, int64_t b) { return b ? a / b : 0; }
inline int64_t ceil_div(int64_t a, int64_t b) { return b ? (a + b - 1) / b : 0; }
inline int64_t modulo(int64_t a, int64_t b) { return b ? a % b : 0; }

// ---- Reading a call ----

inline std::string shown(const Axes& axes) {
  std::string text;
  for (int64_t axis : axes) text += (text.empty() ? "" : ", ") + std::to_string(axis);
  return "[" + text + "]";
}

inline int64_t in_range(const char* name, int64_t value, int64_t low, int64_t high) {
  if (low <= value && value <= high) return value;
  throw Error(std::string(name) + " must be set, from " + std::to_string(low) + " to " +
              std::to_string(high) + "; found " + std::to_string(value) + ".");
}

enum class Form { PACKED, ROWS, TABLE };

// An entry of the manifest's `arrays`, at the sizes of one call.
struct Declaration {
  const char* name;
  Form form;
  int64_t item_bytes, alignment;
  size_t least_rank, rank;
  std::optional<Axes> shape;
};

// A checked array. An axis that never moves has the stride 0.
struct View {
  template <class Pointer>
  View(const Declaration& declared, const Array<Pointer>& given)
      : name(declared.name), data(given.data), is_written(std::is_same_v<Pointer, void*>) {
    read_shape(declared, given.shape);
    read_strides(declared, given.strides);
    if (!bytes) return;
    if (!data) refuse("is null, and this kernel takes it.");
    if (uintptr_t(data) % declared.alignment) {
      refuse("must start at a multiple of " + std::to_string(declared.alignment) + " bytes.");
    }
  }

  const char* name;
  const void* data;
  bool is_written, is_packed = true;
  Axes shape, strides;
  int64_t bytes = 0;

 private:
  [[noreturn]] void refuse(const std::string& reason) const { throw Error(name + (" " + reason)); }

  // Leading axes that are left out have size 1.
  Axes with_all_axes(const Declaration& declared, Axes axes, int64_t filler) const {
    const bool counts = std::all_of(axes.begin(), axes.end(), [](int64_t n) { return n >= 0; });
    if (!counts || axes.size() < declared.least_rank || axes.size() > declared.rank) {
      refuse("has " + std::to_string(declared.rank) + " axes, and no size or stride may be "
             "negative; found " + shown(axes) + ".");
    }
    axes.insert(axes.begin(), declared.rank - axes.size(), filler);
    return axes;
  }

  void read_shape(const Declaration& declared, const Axes& given) {
    if (given.empty() && !declared.shape) refuse("needs its shape: write {pointer, {size, ...}}.");
    shape = given.empty() ? *declared.shape : with_all_axes(declared, given, 1);
    if (declared.shape && shape != *declared.shape) {
      refuse("must have the shape " + shown(*declared.shape) + " for these sizes; found " +
             shown(given) + ".");
    }
  }

  void read_strides(const Declaration& declared, const Axes& given) {
    strides = given.empty() ? Axes(shape.size()) : with_all_axes(declared, given, 0);
    const bool is_empty = product(shape) == 0;
    const int64_t step = declared.alignment / declared.item_bytes;
    const auto demand = [&](bool holds, const char* rule) {
      if (holds) return;
      refuse(rule + ("; found the strides " + shown(given)) + ", for an alignment of " +
             std::to_string(step) + " elements.");
    };
    int64_t packed = 1, span = 1;
    for (size_t axis = shape.size(); axis-- > 0; packed = product({packed, shape[axis]})) {
      int64_t& stride = strides[axis];
      if (is_empty || shape[axis] == 1) {
        stride = 0;
        continue;
      }
      if (given.empty()) stride = packed;
      demand(given.empty() || axis + given.size() >= shape.size(), "needs a stride for each axis");
      is_packed = is_packed && stride == packed;
      span += product({shape[axis] - 1, stride});
      const bool is_aligned = axis + 1 == shape.size() ? stride == 1 : stride % step == 0;
      demand(declared.form != Form::PACKED || is_packed, "must be packed");
      demand(declared.form != Form::ROWS || is_aligned, "must have contiguous, aligned rows");
      demand(!is_written || stride > 0, "is written, so it cannot broadcast");
    }
    // Each axis must step over all that those with shorter strides reach.
    for (size_t axis = 0; is_written && axis < shape.size(); ++axis) {
      int64_t reach = 1;
      for (size_t x = 0; x < shape.size(); ++x) {
        if (x != axis && strides[x] <= strides[axis]) reach += product({shape[x] - 1, strides[x]});
      }
      demand(!strides[axis] || strides[axis] >= reach, "is written, so it cannot overlap itself");
    }
    if (declared.form == Form::TABLE && span > INT32_MAX) {
      refuse("spans too many elements: tables are indexed in 32 bits.");
    }
    bytes = is_empty ? 0 : product({span, declared.item_bytes});
  }
};

// Strided arrays may interleave, as keys and values do in one cache, so only their starts count.
inline void demand_apart(std::initializer_list<const View*> views) {
  for (const View* a : views) {
    for (const View* b : views) {
      if (a == b || !a->is_written || !a->bytes || !b->bytes) continue;
      const int64_t gap = intptr_t(b->data) - intptr_t(a->data);
      if (gap == 0 || (a->is_packed && b->is_packed && -b->bytes < gap && gap < a->bytes)) {
        throw Error(std::string(a->name) + " is written, and overlaps " + b->name + ".");
      }
    }
  }
}

template <size_t BYTES>
struct Parameters {
  template <class Field>
  void set(size_t offset, Field value) {
    std::memcpy(bytes + offset, &value, sizeof value);
  }

  void set_i32(size_t offset, const char* name, int64_t value) {
    set(offset, int32_t(in_range(name, value, INT32_MIN, INT32_MAX)));
  }

  alignas(8) unsigned char bytes[BYTES] = {};
};

// ---- Scratch ----

enum Role { SCRATCH, ZEROED_SCRATCH, COUNTERS, ROLES };

// The scratch memory of calls that run in order: keep one for each stream. It grows as needed, and
// frees nothing until it is destroyed, since a CUDA graph may still use an earlier block.
class Workspace {
 public:
  Workspace() = default;
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    for (void* block : owned_) cudaFree(block);
    if (fault_) cudaFreeHost(fault_);
  }

  // Throws, once, if a call that has run found a wrong length, page or position. Waits for nothing.
  void throw_if_faulted() {
    volatile int* const word = fault_;
    const int number = word ? *word : 0;
    if (!number) return;
    *word = 0;
    throw Error(std::string("An earlier call with this Workspace gave wrong results: ") +
                fault_messages_[number - 1] + ". Only the device could see that. Correct those "
                "values, then repeat that call and all that used its results.");
  }

 private:
  friend class Scratch;

  char* reserve(Role role, int64_t bytes, cudaStream_t stream) {
    if (!owned_.empty() && device_ != current_device()) {
      throw Error("This Workspace belongs to another device. Keep one for each stream.");
    }
    if (bytes <= sizes_[role]) return blocks_[role];
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream, &capture), "querying the stream");
    if (capture != cudaStreamCaptureStatusNone) {
      throw Error("A Workspace cannot grow during a capture. Launch once at these sizes first.");
    }
    const int64_t size = most({bytes, 2 * sizes_[role]});
    void* block = nullptr;
    device_ = current_device();
    if (!fault_) pin_fault_word();
    check(cudaMalloc(&block, size), "allocating scratch");
    owned_.push_back(block);
    if (role == COUNTERS) check(cudaMemsetAsync(block, 0, size, stream), "clearing counters");
    sizes_[role] = size;
    return blocks_[role] = static_cast<char*>(block);
  }

  // Made with the first block, so that no capture ever has to.
  void pin_fault_word() {
    void *word = nullptr, *mapped = nullptr;
    check(cudaHostAlloc(&word, sizeof(int), cudaHostAllocMapped), "pinning a word for faults");
    *(fault_ = static_cast<int*>(word)) = 0;
    check(cudaHostGetDevicePointer(&mapped, word, 0), "mapping the word for faults");
    fault_address_ = reinterpret_cast<int64_t>(mapped);
  }

  int device_ = 0;
  int* fault_ = nullptr;
  int64_t fault_address_ = 0;
  const char* const* fault_messages_ = nullptr;
  char* blocks_[ROLES] = {};
  int64_t sizes_[ROLES] = {};
  std::vector<void*> owned_;
};

// Lays one call's scratch arrays out in a workspace.
class Scratch {
 public:
  struct Slot {
    Role role;
    int64_t offset;
  };

  Slot add(Role role, int64_t bytes) {
    if (!bytes) return blank_;
    const Slot slot = {role, sizes_[role]};
    sizes_[role] += ceil_div(bytes, ALIGNMENT) * ALIGNMENT;
    return slot;
  }

  void allocate(Workspace& workspace, cudaStream_t stream) {
    for (Role role : {SCRATCH, ZEROED_SCRATCH, COUNTERS}) {
      blocks_[role] = workspace.reserve(role, sizes_[role], stream);
    }
    if (const int64_t bytes = sizes_[ZEROED_SCRATCH]) {
      check(cudaMemsetAsync(blocks_[ZEROED_SCRATCH], 0, bytes, stream), "clearing scratch");
    }
  }

  static int64_t fault_address(Workspace& workspace, const char* const* messages) {
    workspace.fault_messages_ = messages;
    return workspace.fault_address_;
  }

  const void* address(Slot slot) const { return blocks_[slot.role] + slot.offset; }
  const void* address(const View& view) const { return view.bytes ? view.data : address(blank_); }

 private:
  static constexpr int64_t ALIGNMENT = 256;
  char* blocks_[ROLES] = {};
  int64_t sizes_[ROLES] = {};
  // Kernels may form an address in an empty array, so those get some zeros.
  Slot blank_ = add(COUNTERS, ALIGNMENT);
};

// ---- Launching ----

// Through the runtime, so that nothing needs linking against the driver.
inline decltype(&cuTensorMapEncodeTiled) find_tensor_map_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found;
#if CUDART_VERSION >= 12050
  const cudaError_t status = cudaGetDriverEntryPointByVersion(
      "cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found);
#else
  const cudaError_t status =
      cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault, &found);
#endif
  check(status, "finding cuTensorMapEncodeTiled");
  if (!function) throw Error("This driver has no cuTensorMapEncodeTiled. It needs CUDA 12.");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

inline void encode_tensor_map(CUtensorMap& map, const char* name, const void* address,
                              CUtensorMapDataType type, CUtensorMapSwizzle swizzle, Operands sizes,
                              Operands byte_strides, std::initializer_list<cuuint32_t> box) {
  static const auto encode = find_tensor_map_encoder();
  cuuint64_t extents[5] = {}, steps[5] = {};
  const cuuint32_t every_element[5] = {1, 1, 1, 1, 1};
  std::copy(sizes.begin(), sizes.end(), extents);
  std::copy(byte_strides.begin(), byte_strides.end(), steps);
  const CUresult status =
      encode(&map, type, cuuint32_t(sizes.size()), const_cast<void*>(address), extents, steps,
             box.begin(), every_element, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(std::string("No tensor map describes ") + name + ", with sizes " + shown(sizes) +
                " and byte strides " + shown(byte_strides) + ": error " +
                std::to_string(int(status)) + ".");
  }
}

// One pass. Making it also makes the device's context current, which tensor maps need.
class Pass {
 public:
  Pass(const void* function, int shared_bytes) : function_(function), shared_bytes_(shared_bytes) {
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "raising a kernel's shared memory limit");
  }

  void launch(dim3 grid, dim3 block, void** arguments, cudaStream_t stream) const {
    if (!grid.x || !grid.y || !grid.z) return;
    check(cudaLaunchKernel(function_, grid, block, arguments, shared_bytes_, stream),
          "launching a kernel");
  }

 private:
  const void* function_;
  int shared_bytes_;
};

// A program's marker kernel allows this many threads only where its instructions were compiled in.
constexpr int MARKED_THREADS = 64;

inline bool can_run(const void* marker, int shared_bytes) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, marker),
        "loading the kernels, which nvcc's -arch must have built for this device");
  return attributes.maxThreadsPerBlock >= MARKED_THREADS &&
         shared_bytes <= device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}
