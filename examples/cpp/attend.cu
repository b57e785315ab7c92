// Attention from C++, on raw arrays in files. For a kernel that takes q, k and v alone:
//
//   attngen emit --host cpp --arch sm_90 --dtype float16 --causal -o build
//   nvcc -arch=sm_90a -I build examples/cpp/attend.cu -o build/attend
//   build/attend BATCH HEADS Q_LEN KV_LEN q.bin k.bin v.bin out.bin
//
// The files must hold arrays of those sizes, and the output has the shape of q.

#include <cstdio>
#include <fstream>
#include <iterator>

#include "attention.cuh"

namespace attention = attngen_attention;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::string read_file(const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(std::string("Cannot read ") + path);
  return {std::istreambuf_iterator<char>(file), {}};
}

void* upload(const std::string& content) {
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, content.size()));
  check(cudaMemcpy(pointer, content.data(), content.size(), cudaMemcpyHostToDevice));
  return pointer;
}

int main(int count, char** words) try {
  if (count != 9) throw std::runtime_error("Give BATCH HEADS Q_LEN KV_LEN Q K V OUT");
  attention::Sizes sizes;
  sizes.batch = std::stoll(words[1]);
  sizes.heads = std::stoll(words[2]);
  sizes.q_len = std::stoll(words[3]);
  sizes.kv_len = std::stoll(words[4]);

  const std::string q = read_file(words[5]);
  std::string out(q.size(), '\xff');
  attention::Arrays arrays;
  arrays.q = upload(q);
  arrays.k = upload(read_file(words[6]));
  arrays.v = upload(read_file(words[7]));
  arrays.out = upload(out);

  attention::Workspace workspace;
  attention::launch(arrays, sizes, workspace);

  check(cudaMemcpy(out.data(), arrays.out.data, out.size(), cudaMemcpyDeviceToHost));
  if (!(std::ofstream(words[8], std::ios::binary) << out << std::flush)) {
    throw std::runtime_error(std::string("Cannot write ") + words[8]);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
