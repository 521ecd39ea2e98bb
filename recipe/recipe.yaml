schema_version: 1

# The owner fills in REPOSITORY_URL and MAINTAINER. `nox -s conda` builds the checkout in place of the tag.
context:
  repository: REPOSITORY_URL
  tag: recipe-1
  build_number: 0
  shared_version: "0.2.0"
  natten_version: "0.21.7"
  pointops_version: "0.1.0"

recipe:
  name: nearops
  version: ${{ shared_version }}

source:
  git: ${{ repository }}
  tag: ${{ tag }}

build:
  number: ${{ build_number }}
  skip: not linux

outputs:
  - package:
      name: nearops-shared
      version: ${{ shared_version }}
    build:
      noarch: generic
      script:
        - mkdir -p $PREFIX/share
        - cp -r shared $PREFIX/share/nearops-shared
    tests:
      - package_contents:
          files:
            - share/nearops-shared/cmake/nearops-shared-config.cmake

  # One output for each `operator` of variants.yaml.
  - package:
      name: nearops-${{ operator }}
      version: ${{ operator_version }}
    build:
      string: ${{ "cpu" if cuda_compiler_version == "None" else "cuda" ~ (cuda_compiler_version | version_to_buildstring) }}_h${{ hash }}_${{ build_number }}
      variant:
        use_keys: [cuda_compiler_version]
        down_prioritize_variant: ${{ 1 if cuda_compiler_version == "None" else 0 }}
      python:
        version_independent: true
      dynamic_linking:
        # `import torch` has loaded it by the time that ours is.
        missing_dso_allowlist: [libtorch.so]
      script:
        env:
          NEAROPS_CUDA: ${{ "0" if cuda_compiler_version == "None" else "1" }}
          TORCH_CUDA_ARCH_LIST: ${{ env.get("TORCH_CUDA_ARCH_LIST", default="7.5;8.0;8.9;9.0;10.0;12.0+PTX") }}
          CMAKE_GENERATOR: Ninja  # which compiles in parallel
          # So that the package holds none of NVIDIA's code.
          SKBUILD_CMAKE_DEFINE: CMAKE_CUDA_RUNTIME_LIBRARY=Shared
        content:
          - rm -r shared  # so that the build uses nearops-shared
          - $PYTHON -m pip install -v --no-deps --no-build-isolation ./packages/${{ operator }}
    requirements:
      build:
        - ${{ compiler("cxx") }}
        - ${{ stdlib("c") }}
        - cmake >=3.26
        - ninja
        - if: cuda_compiler_version != "None"
          then: ${{ compiler("cuda") }}
      host:
        - ${{ pin_subpackage("nearops-shared", exact=True) }}
        - python ${{ python_min }}.*
        - pip
        - scikit-build-core >=1.0
        - if: cuda_compiler_version != "None"
          then:
            - cuda-version ${{ cuda_compiler_version }}.*
            - cuda-cudart-dev
      run:
        - python >=${{ python_min }}
        - if: cuda_compiler_version == "None"
          then: pytorch >=2.10 cpu*
          else: pytorch >=2.10 cuda${{ (cuda_compiler_version | default(""))[:2] }}*
      ignore_run_exports:
        by_name: [python_abi]
    tests:
      - script: python smoke.py ${{ operator }}
        files:
          recipe: [smoke.py]

  # The last two take the import names of other projects, so they are opt-in.
  - package:
      name: nearops-natten
      version: ${{ natten_version }}
    build:
      noarch: python
      script: $PYTHON -m pip install -v --no-deps --no-build-isolation ./packages/natten
    requirements:
      host:
        - python ${{ python_min }}.*
        - pip
        - scikit-build-core >=1.0
      run:
        - python >=${{ python_min }}
        - nearops-local-attention >=0.2
      run_constraints:
        - natten <0a0
    tests:
      - script: python smoke.py natten
        files:
          recipe: [smoke.py]
        requirements:
          run:
            - python ${{ python_min }}.*
    about:
      summary: nearops's stand-in for NATTEN, not the original

  - package:
      name: nearops-pointops
      version: ${{ pointops_version }}
    build:
      noarch: python
      script: $PYTHON -m pip install -v --no-deps --no-build-isolation ./packages/pointops
    requirements:
      host:
        - python ${{ python_min }}.*
        - pip
        - scikit-build-core >=1.0
      run:
        - python >=${{ python_min }}
        - nearops-points >=0.2
    tests:
      - script: python smoke.py pointops
        files:
          recipe: [smoke.py]
        requirements:
          run:
            - python ${{ python_min }}.*
    about:
      summary: nearops's stand-ins for pointops, pointops_cuda, pointnet2_ops and knn_cuda, not the originals

about:
  homepage: ${{ repository }}
  repository: ${{ repository }}
  summary: PyTorch operators over neighbourhoods, with native CPU and CUDA kernels
  license: MIT
  license_file: LICENSE

extra:
  feedstock-name: nearops
  recipe-maintainers:
    - MAINTAINER
