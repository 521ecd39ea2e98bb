# A tag such as psa-v0.2.0 builds and tests that package's sdist and manylinux wheel, and publishes them.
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
      - run: pipx run nox -s release -- "$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: wheel
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write  # for trusted publishing
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
