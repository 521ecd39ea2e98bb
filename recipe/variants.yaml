operator: [local-attention, local-relation, psa, points, rnn]
operator_version: ["0.2.0", "0.2.0", "0.2.0", "0.2.0", "0.2.0"]
zip_keys: [[operator, operator_version]]

# For local builds. On conda-forge, its global pinning gives these.
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
cxx_compiler: [gxx]
cxx_compiler_version: ["14"]
cuda_compiler: [cuda-nvcc]
cuda_compiler_version: ["None", "12.9", "13.0"]
python_min: ["3.10"]
