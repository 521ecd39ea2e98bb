# A tag such as psa-v0.1.0 builds that package's sdist and manylinux wheel.
name: wheels
on:
  push:
    tags: ["*-v[0-9]*"]
permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-latest
    container: quay.io/pypa/manylinux_2_28_x86_64
    env:
      NEAROPS_CUDA: "1"
      CUDA_HOME: /usr/local/cuda-12.9
      TORCH_CUDA_ARCH_LIST: 7.5;8.0;8.9;9.0;10.0;12.0+PTX
    steps:
      - uses: actions/checkout@v4
      - name: Install nvcc
        run: |
          dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-nvcc-12-9 cuda-cudart-devel-12-9
      - name: Build
        run: |
          package="${GITHUB_REF_NAME%-v*}"
          grep -qx "version = \"${GITHUB_REF_NAME##*-v}\"" "packages/$package/pyproject.toml"
          pipx run nox -s build -- "$package"
          auditwheel repair --exclude libtorch.so --wheel-dir dist dist/*-linux_x86_64.whl
          rm dist/*-linux_x86_64.whl
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ github.ref_name }}
          path: dist
