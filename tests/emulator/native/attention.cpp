// As on CUDA, attention keeps no matrix of scores where a fused kernel will do. Here that is the CPU's.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "install.h"

namespace emu {
namespace {

int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool, std::optional<double>,
                         bool grouped) {
  auto fits = [&](const at::Tensor& tensor) {
    return tensor.dim() == 4 && tensor.sym_numel() > 0 && tensor.sym_stride(3) == 1 &&
           tensor.sym_size(0) == query.sym_size(0) && tensor.sym_size(3) == query.sym_size(3) &&
           (grouped || tensor.sym_size(1) == query.sym_size(1));
  };
  bool mask_fits = !mask || !mask->defined() || (!mask->requires_grad() && (mask->dim() == 2 || mask->dim() == 4));
  auto backend = at::SDPBackend::math;
  if (dropout == 0 && mask_fits && fits(query) && fits(key) && fits(value)) {
    if (at::globalContext().userEnabledFlashSDP()) {
      backend = at::SDPBackend::flash_attention;
    } else if (at::globalContext().userEnabledMemEfficientSDP() && !grouped) {
      backend = at::SDPBackend::efficient_attention;  // operators.py has it, since context parallelism needs it
    }
  }
  return static_cast<int64_t>(backend);
}

}  // namespace

void install_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose_attention);
}

}  // namespace emu
