// Runs an AOTInductor package without Python, on an image of (batch, 4, 6, 6), and prints each output's sum.
//
//   serve <package.pt2> <batch> <library>...
#include <ATen/ATen.h>
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>

int main(int count, char** arguments) {
  if (count < 3) {
    std::cerr << "usage: serve <package.pt2> <batch> <library>...\n";
    return 2;
  }
  for (int i = 3; i < count; ++i) {
    if (dlopen(arguments[i], RTLD_NOW)) continue;
    std::cerr << dlerror() << "\n";
    return 1;
  }
  torch::inductor::AOTIModelPackageLoader model(arguments[1]);
  const int64_t batch = std::stoi(arguments[2]);
  const at::Tensor image = at::arange(batch * 4 * 6 * 6, at::kFloat).view({batch, 4, 6, 6}) / 100;
  for (const at::Tensor& output : model.run({image})) std::cout << output.sum().item<double>() << "\n";
}
